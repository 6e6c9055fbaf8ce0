/** The plugin. It needs nothing that Jupyter Notebook lacks. */

import { ILabShell, ILayoutRestorer, JupyterFrontEnd, JupyterFrontEndPlugin } from '@jupyterlab/application';
import { ICommandPalette } from '@jupyterlab/apputils';
import { INotebookTracker } from '@jupyterlab/notebook';
import { ISettingRegistry } from '@jupyterlab/settingregistry';
import { IStatusBar } from '@jupyterlab/statusbar';

import { Actions } from './actions';
import { Api } from './api';
import { emptyClearedCards } from './cards';
import { addCommands } from './commands';
import { ClustersModel } from './model';
import { Notebooks } from './notebooks';
import { notifyOfCrashes, notifyOfJobs } from './notifications';
import { pageDialog, PageWidget } from './views/page';
import { ClustersPanel } from './views/panel';
import { StatusItem } from './views/status';
import { Tabs } from './views/tabs';

const PLUGIN_ID = 'ray-notebook:plugin';

function activate(
  app: JupyterFrontEnd,
  tracker: INotebookTracker | null,
  labShell: ILabShell | null,
  restorer: ILayoutRestorer | null,
  palette: ICommandPalette | null,
  statusBar: IStatusBar | null,
  registry: ISettingRegistry | null,
): void {
  const model = new ClustersModel(new Api(app.serviceManager.serverSettings), localStorage);
  document.addEventListener('visibilitychange', () => document.hidden || model.refresh());
  const notebooks = new Notebooks(app, tracker);
  const tabs = labShell && new Tabs(labShell);
  const actions = new Actions(model, notebooks, page =>
    tabs ? tabs.show(page.id, page.title, () => new PageWidget(page)) : pageDialog(page),
  );
  const context = { model, actions, notebooks };
  notebooks.onActiveChanged(() =>
    model.follow(notebooks.activeKernelId, notebooks.active?.context.path ?? null),
  );

  const sidebar = new ClustersPanel(context);
  sidebar.id = 'ray-notebook-sidebar';
  app.shell.add(sidebar, 'left', { rank: 250 });
  restorer?.add(sidebar, sidebar.id);
  const showSidebar = () => {
    // Jupyter Notebook does not open its closed side panel for a widget that is activated there.
    if (!labShell && !sidebar.isVisible) {
      (app.shell as { expandLeft?: (id: string) => void }).expandLeft?.(sidebar.id);
    }
    app.shell.activateById(sidebar.id);
  };
  const showTab = tabs ? () => tabs.show('clusters', 'Ray', () => new ClustersPanel(context)) : undefined;

  addCommands(app.commands, palette, context, { showSidebar, showTab });
  notifyOfCrashes(context);
  notifyOfJobs(context);
  emptyClearedCards();
  model.stateChanged.connect(() => {
    const asked = model.crashes.find(crash => notebooks.takeRestoreRequest(crash));
    if (asked) {
      void actions.restore(asked);
    }
  });
  statusBar?.registerStatusItem(PLUGIN_ID, {
    item: new StatusItem(model, showSidebar),
    align: 'left',
    rank: 10,
  });

  void registry?.load(PLUGIN_ID).then(settings => {
    const apply = () => model.configure(settings.composite);
    settings.changed.connect(apply);
    apply();
  });
}

const plugin: JupyterFrontEndPlugin<void> = {
  id: PLUGIN_ID,
  description: 'Shows Ray clusters live, explains what is wrong, and restores variables after a crash.',
  autoStart: true,
  optional: [INotebookTracker, ILabShell, ILayoutRestorer, ICommandPalette, IStatusBar, ISettingRegistry],
  activate,
};

export default plugin;
