// Initializes the page: each task's section from its embedded JSON, the figures, and printing.

async function startTask(section) {
  const dataElement = section.querySelector("script");
  if (!dataElement) return; // No run is stored yet.
  const data = JSON.parse(dataElement.textContent);
  const [table, getCurve, getLeaderCurve] = await Promise.all([
    unpackTable(data.table),
    unpackCurves(data.curves),
    unpackCurves(data.leaders.curves),
  ]);
  const instances = new Instances(table);
  const leaders = createLeaderLines(data, instances, getLeaderCurve);
  const figure = section.querySelector(".leaders");
  const isOnePoint = data.leaders.entries.length === 1 && areSinglePoints(leaders);
  if (isOnePoint) figure.remove(); // The headline gives that number.
  else new Chart(figure, data, `${data.fileStem}-best`, { clipsOutliers: true }).show(leaders);
  new Explorer(section.querySelector(".explorer"), data, instances, getCurve);
}

// The lines beside the headline. An algorithm's only line needs no parameters in its label.
function createLeaderLines(data, instances, getCurve) {
  const algorithms = data.leaders.entries.map(({ row }) => instances.getAlgorithm(row));
  const lines = data.leaders.entries.map(({ row, role, isWinner, change }, index) => {
    const line = { ...instances.createLine(row, getCurve(index)), isWinner };
    if (algorithms.filter((name) => name === algorithms[index]).length === 1) line.label = algorithms[index];
    if (change) line.label = `${algorithms[index]}, ${change}`;
    if (role) line.label += ` [${role}]`;
    return line;
  });
  const styledLines = [];
  for (const line of mergeIdenticalLines(lines)) {
    styledLines.push({ ...line, ...chooseLineStyle(data.colors[instances.getAlgorithm(line.row)], styledLines) });
  }
  return styledLines;
}

// Shows a figure's image at full size, over the page, until it is clicked.
function openFigure(figure) {
  const dialog = addElement(document.body, "dialog", { className: "full-size" });
  addElement(dialog, "button", { type: "button", textContent: "Close" });
  dialog.append(figure.querySelector("img").cloneNode());
  dialog.onclick = () => dialog.close();
  dialog.onclose = () => dialog.remove();
  dialog.showModal();
}

// Gives each cell its column's heading, which a phone shows in place of the heading row.
function labelCells(table) {
  const headings = [...table.tHead.rows[0].cells].map((cell) => cell.textContent);
  for (const cell of table.querySelectorAll("td")) cell.dataset.heading = headings[cell.cellIndex];
}

// Sets each table's scale factor, so that it fits the printed page's width.
function fitTablesToPaper() {
  document.body.classList.add("measuring");
  for (const table of document.querySelectorAll("table")) {
    table.style.setProperty("--shrink", Math.min(1, PRINT_WIDTH / table.offsetWidth));
  }
  document.body.classList.remove("measuring");
}

document.querySelectorAll(".table table").forEach(labelCells);
for (const control of document.querySelectorAll(".drawn img, .open-figure")) {
  control.onclick = () => openFigure(control.closest("figure"));
}
addEventListener("beforeprint", fitTablesToPaper);
Promise.all([...document.querySelectorAll(".task")].map(startTask)).then(() => {
  document.body.dataset.ready = "true";
});
