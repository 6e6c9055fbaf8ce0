"""JupyterLab or Jupyter Notebook in a browser page, in a user's words."""

import shutil

_QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


def find_chromium():
    return next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)


def launch(playwright, executable=None):
    return playwright.chromium.launch(executable_path=executable or find_chromium(), args=_QUIET)


class Lab:
    """A browser page that has Jupyter open. `errors` collects the script errors of our extension."""

    def __init__(self, page, server, path):
        self.page, self.errors = page, []
        # Jupyter Notebook raises an error of its own as it loads.
        page.on("pageerror", lambda error: "ray-notebook" in error.stack and self.errors.append(error))
        self.load(server, path)
        self.sidebar = page.locator("#ray-notebook-sidebar")
        self.dialog = page.locator(".jp-Dialog")
        self.toasts = page.locator(".Toastify__toast")

    def load(self, server, path):
        self.page.goto(f"{server.url}{path}?token={server.token}")
        self._wait_for_app()

    def reload(self):
        self.page.reload()
        self._wait_for_app()

    def _wait_for_app(self):
        self.page.wait_for_function("window.jupyterapp?.commands.hasCommand('ray-notebook:show')")
        self.page.evaluate("window.jupyterapp.restored")

    def command(self, name, **args):
        self.page.evaluate("([name, args]) => void window.jupyterapp.commands.execute(name, args)", [name, args])

    def show_sidebar(self):
        self.command("ray-notebook:show")
        self.sidebar.wait_for()

    def wait_for_kernel(self):
        self.page.wait_for_function(
            "window.jupyterapp.shell.currentWidget?.sessionContext?.session?.kernel?.status === 'idle'"
        )

    def use(self):
        """What the page holds after a garbage collection."""
        session = self.page.context.new_cdp_session(self.page)
        session.send("Performance.enable")
        session.send("HeapProfiler.collectGarbage")
        found = {metric["name"]: metric["value"] for metric in session.send("Performance.getMetrics")["metrics"]}
        session.detach()
        heap = found["JSHeapUsedSize"] / 1e6
        return {"script heap, MB": heap, "DOM nodes": found["Nodes"], "listeners": found["JSEventListeners"]}

    def section(self, title):
        return self.sidebar.locator(f'[data-section="{title}"]')

    def press(self, label, within=None):
        (within or self.sidebar).get_by_role("button", name=label, exact=True).first.click()

    def answer(self, label):
        self.dialog.locator("button", has_text=label).click()
        self.dialog.wait_for(state="detached")

    def cell(self, index):
        return self.page.locator(".jp-Notebook:visible .jp-Cell").nth(index)

    def run(self, index):
        """Start a cell, and give its output area."""
        self.page.evaluate("index => { window.jupyterapp.shell.currentWidget.content.activeCellIndex = index }", index)
        self.command("notebook:run-cell")
        return self.cell(index).locator(".jp-OutputArea")

    def finish(self, index, timeout_s=120):
        """Run a cell to its end, which must not be an error, and give the text of its output."""
        outputs = self.page.evaluate(
            """([index, timeoutS]) => new Promise((resolve, reject) => {
                const { content } = window.jupyterapp.shell.currentWidget;
                content.activeCellIndex = index;
                const timer = setTimeout(() => reject(new Error(`Cell ${index} is still running.`)), timeoutS * 1000);
                window.jupyterapp.commands.execute('notebook:run-cell')
                    .then(() => resolve(content.widgets[index].model.outputs.toJSON()), reject)
                    .finally(() => clearTimeout(timer));
            })""",
            [index, timeout_s],
        )
        assert not [output for output in outputs if output["output_type"] == "error"], outputs
        return "".join("".join(o.get("text") or o.get("data", {}).get("text/plain", "")) for o in outputs)

    def open(self, path):
        self.command("docmanager:open", path=path)
        self.page.wait_for_function("path => window.jupyterapp.shell.currentWidget?.context?.path === path", arg=path)
        self.wait_for_kernel()

    def set_cells(self, *sources):
        """Replace all cells of the notebook in front."""
        self.page.evaluate(
            """sources => {
                const { sharedModel } = window.jupyterapp.shell.currentWidget.model;
                const cells = sources.map(source => ({ cell_type: 'code', source, metadata: { trusted: true } }));
                const old = sharedModel.cells.length;
                sharedModel.insertCells(old, cells);
                sharedModel.deleteCellRange(0, old);
            }""",
            sources,
        )

    def restart_kernel(self):
        self.page.evaluate("window.jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
        self.wait_for_kernel()

    def run_new(self, source):
        index = self.page.evaluate(
            """source => {
                const { sharedModel } = window.jupyterapp.shell.currentWidget.model;
                sharedModel.addCell({ cell_type: 'code', source, metadata: { trusted: true } });
                return sharedModel.cells.length - 1;
            }""",
            source,
        )
        return self.run(index)
