"""The card in a real browser."""

import re

import pytest
from playwright.sync_api import expect

from ray_notebook.ipython import progress_bar
from ray_notebook.monitor.inspection import CellProgress
from support.lab import Lab

START = "%load_ext ray_notebook\n%ray_start"
BLOCK = "import ray; ray.get(ray.remote(num_gpus=1)(lambda: 0).remote())"

# Colab's own function gives the address of its proxy for a port of the kernel's machine.
COLAB = "<script>google = {colab: {kernel: {accessAllowed: true, proxyPort: async port => `http://127.0.0.1:${port}/`}}}</script>"


@pytest.fixture
def lab(new_page, jupyter):
    jupyter.add_notebook("card.ipynb", [START, BLOCK, "%ray_status"])
    return Lab(new_page(), jupyter, "lab/tree/card.ipynb")


@pytest.mark.extended
def test_the_card_moves_during_a_cell_and_a_reopened_notebook_shows_a_picture(lab):
    page = lab.page
    lab.wait_for_kernel()
    output = lab.run(0)
    card = output.locator(".rnb-card:visible")
    expect(card.locator(".rnb-fresh")).to_be_visible()
    expect(card).to_have_count(1)
    expect(lab.run(1)).to_contain_text("This cell is waiting for Ray")
    expect(card).to_contain_text("has no GPU")

    # The progress bar changes each second, so the notebook may never be seen without unsaved changes.
    page.evaluate("window.jupyterapp.shell.currentWidget.context.save()")
    page.evaluate("window.jupyterapp.shell.currentWidget.sessionContext.shutdown()")
    page.reload()
    expect(card).to_contain_text("as of")
    expect(card.locator("svg")).to_have_count(3)
    page.get_by_text("model not found").wait_for(state="attached")
    expect(page.get_by_text("model not found")).to_be_hidden()


@pytest.mark.extended
def test_a_card_leaves_only_empty_views_in_the_page_and_hides_no_other_output(lab):
    lab.wait_for_kernel()
    lab.finish(0)
    lab.page.evaluate("window.parts = []")
    # The kernel empties the first card, which stays as a picture. The sidebar empties the second, which is run again.
    for shown_in in (0, 2):
        lab.cell(shown_in).locator(".widget-html-content .rnb-meters").wait_for()
        lab.page.evaluate("parts.push(...document.querySelectorAll('.rnb-card .widget-html-content'))")
        lab.finish(2)
    lab.page.wait_for_function("parts.every(part => !part.isConnected && !part.hasChildNodes())")
    expect(lab.cell(0).locator(".rnb-card:visible")).to_contain_text("as of")
    expect(lab.cell(2).locator(".rnb-fresh")).to_be_visible()
    # The rule that hides a dead widget must not match what follows another kind of picture.
    output = lab.run_new("%ray_inspect stack kernel\nprint('after', 'the stack')")
    expect(output.get_by_text("after the stack", exact=True)).to_be_visible()


@pytest.mark.extended
def test_a_progress_bar_that_gets_no_update_says_so(new_page):
    page = new_page()
    page.set_content(progress_bar.render(CellProgress("01", done=1, running=1, current=True)))
    note = page.get_by_text("no update since")
    page.evaluate("window.all = document.getAnimations(); all.forEach(it => { it.pause(); it.currentTime = 2000 })")
    assert note.is_hidden()
    page.evaluate("all.forEach(it => it.finish())")
    assert note.is_visible()


@pytest.mark.extended
def test_on_a_simulated_colab_the_card_moves_during_a_cell_without_widgets(new_page, new_kernel):
    kernel = new_kernel(env={"COLAB_RELEASE_TAG": "simulated"})
    html = kernel.run(START + " --num-cpus 1").displays[-1]["text/html"]
    port = re.search(r"proxyPort\((\d+)", html)[1]
    page = new_page()
    assert page.goto(f"http://127.0.0.1:{port}/guess/card").status == 404
    page.set_content(COLAB + html)
    cell = kernel.send(BLOCK)
    expect(page.locator(".rnb-card")).to_contain_text("has no GPU")
    kernel.interrupt()
    kernel.result(cell)
    assert "GET" not in kernel.run("%ray_stop").text
    with pytest.raises(Exception, match="CONNECTION_REFUSED"):
        page.goto(f"http://127.0.0.1:{port}/")
