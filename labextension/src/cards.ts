/** Frees the live card of a cell that is run again. */

import { NotebookActions } from '@jupyterlab/notebook';

/**
 * JupyterLab 4.7 keeps every view of a widget, with its elements, until the notebook is closed. The kernel empties a
 * card that it replaces, but the views of a cell that is run again have stopped listening to it by then.
 */
export function emptyClearedCards(): void {
  NotebookActions.executionScheduled.connect((_, { cell }) => {
    const parts = cell.node.querySelectorAll('.rnb-card .widget-html-content');
    // The output is cleared next, and keeps its height meanwhile only if it still has its content.
    setTimeout(() => parts.forEach(part => part.isConnected || part.replaceChildren()));
  });
}
