// Learning curves, drawn with plotly.js.

const DARK = matchMedia("(prefers-color-scheme: dark)");
const TOUCH = matchMedia("(pointer: coarse)");
const PRINT_WIDTH = 680; // A4 less its margins, in CSS pixels
const PLOT_HEIGHT = 330; // without the legend
const LEGEND_HANDLE = 55; // pixels of a legend's entry, without its text
const CHARACTER_WIDTH = 6.5;
const LINE_WIDTH = 1.6;
const WINNER_LINE_WIDTH = 3.2;
const MAX_HOVERED = 12; // Up to this many curves, hovering lists them all.

// Plotly reads a few HTML tags in its labels, and users' text must stay text.
function escapeLabel(text) {
  return text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
}

// A label as lines that fit a legend of this width, broken between parameters or names.
function wrapLegendLabel(label, width) {
  const maxLength = (width - 20 - LEGEND_HANDLE) / CHARACTER_WIDTH;
  const lines = [];
  for (const token of label.split(/(?<=,) | (?=and |\(identical\)$)/)) {
    const fits = lines.length > 0 && lines.at(-1).length + 1 + token.length <= maxLength;
    lines.push(fits ? `${lines.pop()} ${token}` : token);
  }
  return lines;
}

// The height in pixels of a legend whose entries fill one row after another.
function estimateLegendHeight(lines, width) {
  const rowHeights = [];
  let remainingWidth = 0;
  for (const { label } of lines) {
    const texts = wrapLegendLabel(label, width);
    const entryWidth = LEGEND_HANDLE + CHARACTER_WIDTH * Math.max(...texts.map((text) => text.length));
    if (entryWidth > remainingWidth) {
      rowHeights.push(0);
      remainingWidth = width - 20;
    }
    remainingWidth -= entryWidth;
    rowHeights.push(Math.max(rowHeights.pop(), 4 + 16 * texts.length));
  }
  return rowHeights.reduce((sum, height) => sum + height, 10);
}

// Whether every run gave one number, so that `lines` are scores and not curves.
function areSinglePoints(lines) {
  return lines.length > 0 && lines.every(({ curve }) => curve.x.length <= 1);
}

// One chart of lines, as lines.js defines them.
// With `clipsOutliers`, the y-axis may omit extreme values. Otherwise it spans every curve.
//
// Each draw derives the axes from `lines` and `zoom`. Plotly's own saved ranges (`uirevision`, and
// its reset on a double click) date from the first draw, and do not follow a change of lines.
class Chart {
  constructor(figure, data, fileStem, { clipsOutliers = false } = {}) {
    this.plot = figure.querySelector(".plot");
    this.logScale = figure.querySelector(".log-scale");
    this.smooth = figure.querySelector(".smooth");
    this.note = figure.querySelector(".note");
    this.data = data;
    this.lines = [];
    this.hidden = new Set();
    this.zoom = {}; // The ranges that the reader has selected, by axis name.
    this.clipsOutliers = clipsOutliers;
    this.inView = false;
    this.smooth.onchange = () => this.draw();
    this.logScale.onchange = () => {
      delete this.zoom.yaxis;
      this.draw();
    };
    figure.querySelector(".save-svg").onclick = () => this.saveSvg(fileStem);
    DARK.addEventListener("change", () => this.redraw());
    addEventListener("beforeprint", () => this.draw(true));
    addEventListener("afterprint", () => this.draw());
    // A page of many tasks has many charts, so each waits until it is nearly in view.
    const observer = new IntersectionObserver((entries) => {
      if (!entries.some((entry) => entry.isIntersecting)) return;
      observer.disconnect();
      this.inView = true;
      new ResizeObserver(() => this.handleResize()).observe(figure);
    }, { rootMargin: "300px" });
    observer.observe(figure);
  }

  // Shows `lines`, or `emptyText` if there are none.
  show(lines, emptyText = "") {
    if (!this.hasShown) this.smooth.checked = lines.some((line) => isNoisy(line.curve));
    this.hasShown = true;
    const addedLines = lines.filter(({ id }) => !this.lines.some((line) => line.id === id));
    this.lines = lines;
    this.emptyText = lines.length ? "No finite value is stored." : emptyText;
    const duplicates = groupIdenticalLines(lines).filter((group) => group.length > 1);
    this.note.textContent = duplicates.map((group) => `Identical: ${formatLineLabels(group)}.`).join(" ");
    for (const line of addedLines) this.revealLine(line);
    if (lines.length) this.updateLogScaleOption();
    else this.zoom = {};
    this.redraw();
  }

  // Discards any state that would hide a newly added line. A zoom on steps that it covers stays.
  revealLine({ id, curve }) {
    this.hidden.delete(id);
    delete this.zoom.yaxis;
    const [first, last] = this.zoom.xaxis ?? [];
    const isVisible = (x, index) => first <= x && x <= last && curve.mean[index] !== null;
    if (!curve.x.some(isVisible)) delete this.zoom.xaxis;
  }

  updateLogScaleOption() {
    const isPositive = this.lines.every(({ curve }) => getFiniteMeans(curve).every((y) => y > 0));
    this.logScale.disabled = !isPositive;
    this.logScale.checked &&= isPositive;
    this.logScale.parentNode.title = isPositive ? "" : "A log scale needs values above 0.";
  }

  redraw() {
    if (this.inView) this.draw();
  }

  handleResize() {
    if (this.plot.clientWidth !== this.width && !matchMedia("print").matches) this.draw();
  }

  draw(forPrint = false) {
    const isFirstDraw = this.width === undefined;
    this.width = forPrint ? PRINT_WIDTH : this.plot.clientWidth;
    const config = { displayModeBar: false, showSendToCloud: false, showTips: false, doubleClick: false };
    Plotly.react(this.plot, { ...this.buildFigure(this.width, DARK.matches && !forPrint), config });
    if (!isFirstDraw) return;
    this.plot.on("plotly_restyle", () => this.recordHiddenLines());
    this.plot.on("plotly_relayout", (changes) => this.recordZoom(changes));
    this.plot.on("plotly_doubleclick", () => this.resetZoom());
  }

  recordZoom(changes) {
    for (const axis of ["xaxis", "yaxis"]) {
      const isChanged = Object.keys(changes).some((key) => key.startsWith(`${axis}.range`));
      if (isChanged) this.zoom[axis] = [...this.plot.layout[axis].range];
    }
  }

  resetZoom() {
    if (!Object.keys(this.zoom).length) return; // A redraw would remove the tooltip of a tap.
    this.zoom = {};
    this.draw();
  }

  // Remembers which lines the reader has hidden by clicking the legend.
  recordHiddenLines() {
    const hidden = this.plot.data.filter((trace) => trace.visible === "legendonly");
    this.hidden = new Set(hidden.map((trace) => trace.legendgroup));
  }

  async saveSvg(fileStem) {
    const figure = this.buildFigure(800, false);
    figure.layout.paper_bgcolor = "white";
    const size = { width: figure.layout.width, height: figure.layout.height };
    const svg = await Plotly.toImage(figure, { format: "svg", imageDataOnly: true, ...size });
    saveFile(`${fileStem}.svg`, svg, "image/svg+xml");
  }

  buildFigure(width, dark) {
    const isCategorical = areSinglePoints(this.lines);
    const bands = [];
    const curves = [];
    const applySmoothing = (line) => (this.smooth.checked ? { ...line, curve: smoothCurve(line.curve) } : line);
    const lines = this.lines.map(applySmoothing);
    for (const [index, { id, label, color, dash, isWinner, curve }] of lines.entries()) {
      const shared = { legendgroup: id, visible: this.hidden.has(id) ? "legendonly" : true };
      const lineColor = formatLineColor(color, dark);
      bands.push({
        ...shared,
        ...(isCategorical ? {} : computeBandOutline(curve, this.logScale.checked)),
        mode: "none",
        fill: "toself",
        fillcolor: formatLineColor(color, dark, 0.13),
        hoverinfo: "skip",
        showlegend: false,
      });
      curves.push({
        ...shared,
        name: wrapLegendLabel(label, width).map(escapeLabel).join("<br>"),
        x: isCategorical ? [index] : curve.x,
        y: curve.mean,
        mode: getFiniteMeans(curve).length > 1 ? "lines" : "markers",
        line: { color: lineColor, dash, width: isWinner ? WINNER_LINE_WIDTH : LINE_WIDTH },
        marker: { color: lineColor, size: isWinner ? 13 : 9 },
        error_y: { visible: isCategorical, array: curve.stderr, color: lineColor },
        zorder: isWinner ? 1 : 0,
        hovertemplate: "%{y:.4~g}",
      });
    }
    return { data: [...bands, ...curves], layout: this.buildLayout(lines, width, dark) };
  }

  buildLayout(lines, width, dark) {
    const [ink, rule, paper] = dark ? ["#e6e7e9", "#34373c", "#16181b"] : ["#1a1a1a", "#e8e8e8", "#fff"];
    const isEmpty = lines.every(({ curve }) => !getFiniteMeans(curve).length);
    const axis = (title, range) => ({
      visible: !isEmpty,
      ...(range ? { range: [...range], autorange: false } : { autorange: true }),
      title: { text: escapeLabel(title), standoff: 8 },
      gridcolor: rule,
      zeroline: false,
      automargin: true,
      exponentformat: "power",
      minexponent: 6,
      separatethousands: true,
    });
    const logScale = this.logScale.checked;
    const isClipped = this.clipsOutliers && !logScale && !areSinglePoints(lines);
    const yRange = this.zoom.yaxis ?? (isClipped && computeClippedRange(lines, this.data.higherIsBetter));
    const legendHeight = estimateLegendHeight(lines, width);
    const height = PLOT_HEIGHT + legendHeight;
    return {
      width,
      height,
      margin: { l: 55, r: 12, t: 8, b: 45 + legendHeight },
      paper_bgcolor: "rgba(0,0,0,0)",
      plot_bgcolor: "rgba(0,0,0,0)",
      font: { color: ink, family: "system-ui, sans-serif", size: 12 },
      showlegend: true,
      legend: {
        orientation: "h",
        xref: "container",
        x: 0,
        yref: "container",
        y: 0,
        yanchor: "bottom",
        maxheight: height,
        tracegroupgap: 0,
      },
      hovermode: lines.length <= MAX_HOVERED ? "x unified" : "closest",
      hoverlabel: { bgcolor: paper, font: { color: ink }, namelength: -1 },
      dragmode: TOUCH.matches ? false : "zoom", // A finger must be able to scroll past the chart.
      annotations: isEmpty ? [{ text: this.emptyText, xref: "paper", yref: "paper", showarrow: false }] : [],
      xaxis: {
        ...axis(this.smooth.checked ? "Step (curves are smoothed)" : "Step", this.zoom.xaxis),
        ...(areSinglePoints(lines) && { visible: false }),
      },
      yaxis: {
        ...axis(this.data.yLabel, yRange),
        // By default, a log axis labels 0.08 as "8".
        ...(logScale ? { type: "log", tickformat: ",~g", nticks: 4 } : { type: "linear" }),
      },
    };
  }
}
