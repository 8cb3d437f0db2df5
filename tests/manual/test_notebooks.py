import nbclient
import nbformat
import pytest
from helpers import ROOT

NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))


def plots(notebook):
    return sum("image/png" in output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", []))


@pytest.mark.slow
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs_at_a_small_size_and_draws_the_plots_it_shows(path):
    notebook = nbformat.read(path, as_version=4)
    shown = plots(notebook)
    (parameters,) = (cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", []))
    parameters.source = "STEPS, SEEDS = 10_000, 2"
    nbclient.execute(notebook, cwd=path.parent)
    assert plots(notebook) == shown > 0
