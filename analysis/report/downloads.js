// Saves files that are made in the browser. LaTeX is written as latex.py writes it.

const MAX_ROWS_PER_FLOAT = 30;

function saveFile(name, text, type) {
  const href = URL.createObjectURL(new Blob([text], { type }));
  Object.assign(document.createElement("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

function escapeLatex(text) {
  const escaped = [...text].map((character) => LATEX.replacements[character] ?? character).join("");
  const formatCodePoint = (character) => character.codePointAt(0).toString(16).toUpperCase();
  return escaped
    .replace(POWER, (power) => `$^{${toAsciiDigits(power)}}$`)
    .replace(/[^ -~]/gu, (character) => `(U+${formatCodePoint(character).padStart(4, "0")})`);
}

function formatLatexCell(text) {
  if (!new RegExp(`^${LATEX.numericCell}$`).test(text)) {
    return escapeLatex(text) || "--";
  }
  let formula = text
    .replace(/e\+?(-?)0*(\d+)/g, " \\times 10^{$1$2}")
    .replace(POWER, (power) => `^{${toAsciiDigits(power)}}`);
  for (const [symbol, command] of Object.entries(LATEX.mathReplacements)) {
    formula = formula.replaceAll(symbol, command);
  }
  return `$${formula}$`;
}

function renderLatexTable(caption, headings, rows) {
  const line = (cells) => `    ${cells.join(" & ")} \\\\`;
  const floats = [];
  for (let start = 0; start < Math.max(1, rows.length); start += MAX_ROWS_PER_FLOAT) {
    const floatRows = rows.slice(start, start + MAX_ROWS_PER_FLOAT);
    const parts = {
      counter: start ? "\\addtocounter{table}{-1}" : "",
      caption: start ? "Continued" : escapeLatex(caption),
      columns: `l${"r".repeat(headings.length - 1)}`,
      heading: line(headings.map(escapeLatex)),
      body: floatRows.map((row) => line(row.map(formatLatexCell))).join("\n"),
    };
    floats.push(LATEX.frame.replace(/\$\{(\w+)\}/g, (_, name) => parts[name]));
  }
  return floats.join("\n\\clearpage\n");
}
