for (const header of document.querySelectorAll("th")) {
  header.addEventListener("click", () => {
    const direction = header.ariaSort === "ascending" ? -1 : 1;
    for (const other of header.parentElement.cells) other.ariaSort = null;
    header.ariaSort = direction > 0 ? "ascending" : "descending";

    const compare = (a, b) => {
      if (!("value" in a.dataset)) return direction * a.textContent.localeCompare(b.textContent, "en", { numeric: true });
      const [x, y] = [Number(a.dataset.value), Number(b.dataset.value)];
      // What does not apply comes last either way.
      return isNaN(x) || isNaN(y) ? isNaN(x) - isNaN(y) : direction * (x - y);
    };
    const body = header.closest("table").tBodies[0];
    body.append(...[...body.rows].sort((a, b) => compare(a.cells[header.cellIndex], b.cells[header.cellIndex])));
  });
}
