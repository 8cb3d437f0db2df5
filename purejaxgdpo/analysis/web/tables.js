// A phone shows no scroll bar, so a table that is wider than its window says so.
const tableWatcher = new ResizeObserver(() => {
  for (const table of document.querySelectorAll(".table")) {
    table.classList.toggle("is-cut", table.scrollWidth > table.clientWidth + 1);
  }
});
document.querySelectorAll(".table, table").forEach((element) => tableWatcher.observe(element));
