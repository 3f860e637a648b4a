// The table of instances: sorting, filtering, downloads, and picking rows to draw.

const PAGE_ROWS = 15; // Only these are in the document, so the table is quick at any size.
const MAX_PICKED = 24;
const INITIAL_PICK_COUNT = 3;

function addElement(parent, tag, properties = {}) {
  return parent.appendChild(Object.assign(document.createElement(tag), properties));
}

// A task's instances. A row is an index in the table, which lists the best first.
class Instances {
  constructor(table) {
    Object.assign(this, table);
    this.count = table.runs.length;
    this.runsDiffer = table.columns.some((column) => column.heading === "runs");
  }

  getCells(row) {
    return this.columns.map(({ texts, codes }) => texts[codes[row]]);
  }

  getAlgorithm(row) {
    return this.columns[0].texts[this.columns[0].codes[row]];
  }

  // The algorithm, with the values of its swept parameters.
  formatTitle(row) {
    const [algorithm, ...cells] = this.getCells(row);
    const headings = this.columns.slice(1).map((column) => column.heading);
    const parts = this.swept[algorithm]
      .filter((name) => cells[headings.indexOf(name)] !== "")
      .map((name) => `${name} = ${cells[headings.indexOf(name)]}`);
    if (this.runsDiffer) parts.push(this.runs[row] === 1 ? "1 run" : `${this.runs[row]} runs`);
    return parts.length ? `${algorithm} (${parts.join(", ")})` : algorithm;
  }

  // A column's text and exact number in each row. They are parsed on first use.
  getValues(column) {
    column.values ??= new ColumnValues(
      this.getTexts(column),
      this.fields[column.name].map(parseNumber),
      column.isMeasured,
    );
    return column.values;
  }

  getTexts({ texts, codes }) {
    return codes.map((code) => texts[code]);
  }

  // A comparator of rows by exact value. `sign` is 1 for ascending order and -1 for descending.
  // In both, numbers come first, then other values such as "diverged", then empty cells.
  createComparator(column, sign) {
    const [texts, { numbers }] = [this.getTexts(column), this.getValues(column)];
    const groups = texts.map((text, row) => {
      if (text === "") return 2;
      return ["diverged", "failed"].includes(text) || Number.isNaN(numbers[row]) ? 1 : 0;
    });
    const keys = groups.map((group, row) => (group ? texts[row] : numbers[row]));
    return (a, b) => groups[a] - groups[b] || sign * ((keys[a] > keys[b]) - (keys[a] < keys[b]));
  }

  formatCsv(rows) {
    const columns = this.csvNames.map((name) => this.fields[name]);
    const lines = rows.map((row) => `${columns.map((fields) => fields[row]).join(",")}\r\n`);
    return this.csvHeader + lines.join("");
  }

  // A line without its style.
  createLine(row, curve) {
    return { id: String(row), row, label: this.formatTitle(row), unstable: this.unstable[row], curve };
  }
}

class Explorer {
  constructor(section, data, instances, getCurve) {
    Object.assign(this, { data, instances, getCurve });
    this.stateKey = `${section.closest(".task").id} ${data.digest}`;
    this.find = (selector) => section.querySelector(selector);
    this.chart = new Chart(this.find(".chart"), data, `${data.fileStem}-picked`);
    this.order = [...Array(instances.count).keys()];
    this.sorting = null; // {name, sign} of the sorted column
    this.picked = new Map(); // from rows to their lines
    // These follow the handlers of the controls, to which the events come first.
    for (const type of ["click", "input", "change"]) section.addEventListener(type, () => this.recordState());
    this.addHeadings();
    this.addAlgorithmToggles();
    this.find(".previous").onclick = () => this.showPage(this.start - PAGE_ROWS);
    this.find(".next").onclick = () => this.showPage(this.start + PAGE_ROWS);
    this.find(".clear-picks").onclick = () => this.clearPicks();
    this.find(".save-csv").onclick = () => this.saveCsv();
    this.find(".save-latex").onclick = () => this.saveLatex();
    this.restoreState(loadState(this.stateKey) ?? { pickedRows: this.order.slice(0, INITIAL_PICK_COUNT) });
  }

  // Records the reader's choices, so that they survive a reload.
  recordState() {
    saveState(this.stateKey, {
      pickedRows: [...this.picked.keys()],
      filters: this.instances.columns.map((column) => column.input.value),
      disabledAlgorithms: [...this.disabledAlgorithms],
      sorting: this.sorting,
    });
  }

  restoreState({ pickedRows, filters = [], disabledAlgorithms = [], sorting = null }) {
    for (const row of pickedRows) this.pick(row);
    filters.forEach((text, index) => (this.instances.columns[index].input.value = text));
    this.disabledAlgorithms = new Set(disabledAlgorithms);
    for (const box of this.find(".algorithms").elements) box.checked = !this.disabledAlgorithms.has(box.value);
    if (sorting) this.sort(sorting);
    this.filter();
    this.draw();
  }

  addHeadings() {
    const headings = addElement(this.find("thead"), "tr");
    const filters = addElement(this.find("thead"), "tr", { className: "filters" });
    addElement(headings, "th", { scope: "col", textContent: "draw" });
    addElement(filters, "td");
    for (const column of this.instances.columns) {
      column.header = addElement(headings, "th", { scope: "col", title: column.meaning });
      const onclick = () => {
        this.sort({ name: column.name, sign: column.header.ariaSort === "ascending" ? -1 : 1 });
        this.filter();
      };
      addElement(column.header, "button", { type: "button", textContent: column.heading, onclick });
      column.input = addElement(addElement(filters, "td"), "input", {
        size: 1,
        placeholder: "filter",
        ariaLabel: `Filter by ${column.heading}`,
        oninput: () => this.filter(),
      });
      if (column.meaning) {
        const term = addElement(this.find(".terms"), "div");
        addElement(term, "dt", { textContent: column.heading });
        addElement(term, "dd", { textContent: `${column.meaning}.` });
      }
    }
  }

  addAlgorithmToggles() {
    const algorithms = this.instances.columns[0].texts;
    this.find(".algorithms").hidden = algorithms.length < 2;
    for (const name of algorithms) {
      const label = addElement(this.find(".algorithms"), "label");
      const box = addElement(label, "input", { type: "checkbox", checked: true, value: name });
      label.append(name);
      box.onchange = () => {
        if (box.checked) this.disabledAlgorithms.delete(name);
        else this.disabledAlgorithms.add(name);
        this.filter();
        this.draw();
      };
    }
  }

  filter() {
    const errors = [];
    this.conditions = [...this.disabledAlgorithms].map((name) => `without ${name}`);
    this.matching = this.order.filter((row) => !this.disabledAlgorithms.has(this.instances.getAlgorithm(row)));
    for (const column of this.instances.columns) {
      const text = column.input.value.trim();
      column.input.ariaInvalid = "false";
      if (!text) continue;
      this.conditions.push(`${column.heading}: ${text}`);
      try {
        const matches = this.instances.getValues(column).match(text);
        this.matching = this.matching.filter((row) => matches[row]);
      } catch (error) {
        if (!(error instanceof FilterSyntaxError)) throw error;
        errors.push(`The filter on ${column.heading} is not understood: ${error.message}.`);
        column.input.ariaInvalid = "true";
        this.matching = [];
      }
    }
    this.find(".problem").textContent = errors.join(" ");
    this.showPage(0);
  }

  // Sorts by the column `name`. `sign` is 1 for ascending order and -1 for descending.
  sort({ name, sign }) {
    this.sorting = { name, sign };
    for (const { header } of this.instances.columns) header.ariaSort = null;
    const column = this.instances.columns.find((candidate) => candidate.name === name);
    column.header.ariaSort = sign > 0 ? "ascending" : "descending";
    this.order.sort(this.instances.createComparator(column, sign));
  }

  showPage(start) {
    this.start = start;
    const rows = this.matching.slice(start, start + PAGE_ROWS);
    this.find("tbody").replaceChildren();
    for (const row of rows) this.addRow(row);
    const [first, last, total] = [start + 1, start + rows.length, this.matching.length].map(
      (count) => count.toLocaleString("en"),
    );
    const rangeText = rows.length ? `Rows ${first} to ${last} of ${total}` : "No instance matches";
    this.find("output").value = `${rangeText}${this.formatFilterNote()}.`;
    this.find(".previous").disabled = start === 0;
    this.find(".next").disabled = start + PAGE_ROWS >= this.matching.length;
  }

  formatFilterNote() {
    if (!this.conditions.length) return "";
    const all = this.instances.count.toLocaleString("en");
    return `, filtered from ${all} (${this.conditions.join("; ")})`;
  }

  addRow(row) {
    const element = addElement(this.find("tbody"), "tr");
    element.classList.toggle("unstable", Boolean(this.instances.unstable[row]));
    const box = addElement(addElement(element, "td"), "input", {
      type: "checkbox",
      ariaLabel: `Draw ${this.instances.formatTitle(row)}`,
    });
    this.instances.getCells(row).forEach((text, index) => {
      const { name, heading } = this.instances.columns[index];
      const cell = addElement(element, "td", { textContent: text, className: text.length > 22 ? "long" : "" });
      cell.classList.toggle("ranking-score", name === this.data.score);
      cell.dataset.heading = heading;
    });
    const updateCheckbox = () => {
      box.checked = this.picked.has(row);
      const color = this.picked.get(row)?.color;
      box.style.accentColor = color ? `light-dark(${color}, ${formatLineColor(color, true)})` : "";
    };
    updateCheckbox();
    element.onclick = () => {
      if (!this.picked.delete(row)) this.pick(row);
      updateCheckbox();
      this.draw();
    };
  }

  pick(row) {
    const full = this.picked.size >= MAX_PICKED;
    this.find(".problem").textContent = full ? `At most ${MAX_PICKED} curves are drawn at once.` : "";
    if (full) return;
    const style = chooseLineStyle(this.data.colors[this.instances.getAlgorithm(row)], [...this.picked.values()]);
    this.picked.set(row, { ...this.instances.createLine(row, this.getCurve(row)), ...style });
  }

  clearPicks() {
    this.picked.clear();
    this.showPage(this.start);
    this.draw();
  }

  draw() {
    const isOn = (line) => !this.disabledAlgorithms.has(this.instances.getAlgorithm(line.row));
    const emptyText = this.picked.size ? "The ticked rows' algorithms are hidden." : "Tick a row to draw its curve.";
    this.chart.show([...this.picked.values()].filter(isOn), emptyText);
  }

  saveCsv() {
    saveFile(`${this.data.fileStem}-instances.csv`, this.instances.formatCsv(this.matching), "text/csv");
  }

  saveLatex() {
    const headings = this.instances.columns.map((column) => column.heading);
    const rows = this.matching.map((row) => this.instances.getCells(row));
    const caption = `${this.data.caption}${this.formatFilterNote()}. ${this.data.scoreDescription}`;
    const text = renderLatexTable(caption, headings, rows);
    saveFile(`${this.data.fileStem}-instances.tex`, text, "text/x-tex");
  }
}
