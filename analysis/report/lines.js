// A chart's lines, apart from their drawing: styles, smoothing, ranges and duplicates.
// A line is {id, label, color, dash, unstable, isWinner, curve}, and a curve is {x, mean, stderr}.

const DASHES = ["solid", "dash", "dot"];
const MIN_COLOR_DISTANCE = 100; // of about 765, from black to white
const IDENTITY_TOLERANCE = 1e-4; // of a curve's range, which covers the rounding of packed curves
const MAX_NAMED_LINES = 6; // in one label

// The channels of "#rrggbb", or of its counterpart on a dark page.
function getColorChannels(hex, dark) {
  const color = dark ? PALETTE.darkColors[hex] : hex;
  return [1, 3, 5].map((start) => parseInt(color.slice(start, start + 2), 16));
}

function formatLineColor(hex, dark, opacity = 1) {
  return `rgba(${getColorChannels(hex, dark)},${opacity})`;
}

// The smaller of the two colours' distances on a light and on a dark page, weighted as the eye does.
function computeColorDistance(first, second) {
  const distances = [false, true].map((dark) => {
    const [a, b] = [getColorChannels(first, dark), getColorChannels(second, dark)];
    return Math.hypot(...[2.5, 4, 2.5].map((weight, i) => Math.sqrt(weight) * (a[i] - b[i])));
  });
  return Math.min(...distances);
}

// The first {color, dash} that differs clearly from those of `lines`, starting with `preferredColor`.
function chooseLineStyle(preferredColor, lines) {
  const colors = [preferredColor, ...PALETTE.fallbackColors];
  const styles = DASHES.flatMap((dash) => colors.map((color) => ({ color, dash })));
  const isDistinct = ({ color, dash }) =>
    lines.every((line) => line.dash !== dash || computeColorDistance(line.color, color) >= MIN_COLOR_DISTANCE);
  return styles.find(isDistinct) ?? styles[0];
}

function getFiniteMeans({ mean }) {
  return mean.filter((y) => y !== null);
}

function areCurvesIdentical(first, second) {
  const values = getFiniteMeans(first);
  const tolerance = IDENTITY_TOLERANCE * (Math.max(...values) - Math.min(...values));
  const isEqual = (a, b) => a === b || (a !== null && b !== null && Math.abs(a - b) <= tolerance);
  const hasSameSteps = first.x.length === second.x.length && first.x.at(-1) === second.x.at(-1);
  return values.length > 0 && hasSameSteps && first.mean.every((y, i) => isEqual(y, second.mean[i]));
}

// `lines` in groups whose curves would hide each other.
function groupIdenticalLines(lines) {
  const groups = [];
  for (const line of lines) {
    const group = groups.find(([first]) => areCurvesIdentical(first.curve, line.curve));
    if (group) group.push(line);
    else groups.push([line]);
  }
  return groups;
}

// The labels of `lines`, as in "TD, TB and Vtrace".
function formatLineLabels(lines) {
  const labels = lines.slice(0, MAX_NAMED_LINES).map((line) => line.label);
  if (lines.length > labels.length) labels.push(`${lines.length - labels.length} more`);
  return new Intl.ListFormat("en-GB").format(labels);
}

// `lines`, with one line for each group of identical curves, whose label names them all.
function mergeIdenticalLines(lines) {
  return groupIdenticalLines(lines).map((group) =>
    group.length === 1 ? group[0] : { ...group[0], label: `${formatLineLabels(group)} (identical)` },
  );
}

// The band of one standard error around a curve, as a closed outline.
function computeBandOutline({ x, mean, stderr }, logScale) {
  const points = [...x.keys()].filter((i) => mean[i] !== null && stderr[i] !== null);
  const back = [...points].reverse();
  const lower = (i) => Math.max(mean[i] - stderr[i], logScale ? mean[i] / 10 : -Infinity);
  return {
    x: [...points, ...back].map((i) => x[i]),
    y: [...points.map((i) => mean[i] + stderr[i]), ...back.map(lower)],
  };
}

// Whether the median step between points exceeds 20% of the curve's interdecile range.
function isNoisy({ mean }) {
  const values = mean.filter((y) => y !== null);
  if (values.length < 100) return false;
  const sorted = Float64Array.from(values).sort();
  const spread = sorted[Math.floor(0.9 * values.length)] - sorted[Math.floor(0.1 * values.length)];
  const jumps = values.slice(1).map((y, i) => Math.abs(y - values[i]));
  return Float64Array.from(jumps).sort()[jumps.length >> 1] > 0.2 * spread;
}

// A centred moving average over a twentieth of the curve. It narrows at the steep start.
function smoothCurve({ x, mean, stderr }) {
  const average = (values) =>
    values.map((value, i) => {
      const radius = Math.min(Math.ceil(values.length / 40), i);
      const near = values.slice(i - radius, i + radius + 1).filter((y) => y !== null);
      return value === null ? null : near.reduce((sum, y) => sum + y) / near.length;
    });
  return { x, mean: average(mean), stderr: average(stderr) };
}

// Y limits that keep a diverging curve, or one outlying episode, from flattening the other curves.
// They hold the best 95% of each stable curve, and the best point of each unstable one.
// Null where the full range is less than 6 times as wide.
function computeClippedRange(lines, higherIsBetter) {
  const [all, retained] = [[], []];
  const hasStableLine = lines.some((line) => !line.unstable);
  for (const { curve, unstable } of lines) {
    const bestFirst = getFiniteMeans(curve).sort((a, b) => (higherIsBetter ? b - a : a - b));
    const count = unstable && hasStableLine ? 1 : Math.ceil(0.95 * bestFirst.length);
    all.push(...bestFirst);
    retained.push(...bestFirst.slice(0, count));
  }
  let [low, high] = [Math.min(...retained), Math.max(...retained)];
  const span = high - low;
  if (!(span > 0) || Math.max(...all) - Math.min(...all) < 6 * span) return null;
  if (higherIsBetter) low -= 0.3 * span;
  else high += 0.3 * span;
  return [low - 0.05 * span, high + 0.05 * span];
}
