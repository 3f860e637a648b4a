// Parses a filter, such as "≤ 2^-6" or "TD, GTD". The rules are those of filters.py.

const DIGITS = "-0123456789";
const SUPERSCRIPTS = "⁻⁰¹²³⁴⁵⁶⁷⁸⁹";
const DECIMAL = String.raw`[-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?`;
const NUMBER = new RegExp(String.raw`^(${DECIMAL})(?:(%)|([/^])\(?(${DECIMAL})\)?)?$`);
const POWER = new RegExp(`[${SUPERSCRIPTS}]+`, "g");
const MATCH_TOLERANCE = 1e-5;
const OPERATOR_ALIASES = { "≤": "<=", "≥": ">=", "≠": "!=", "−": "-" };
const VALUE_ALIASES = new Map(
  Object.entries({ yes: "true", on: "true", no: "false", off: "false", none: "null" }),
);
const COMPARISONS = {
  "<": (a, b) => a < b,
  "<=": (a, b) => a <= b,
  ">": (a, b) => a > b,
  ">=": (a, b) => a >= b,
};

class FilterSyntaxError extends Error {}

function toAsciiDigits(power) {
  return [...power].map((digit) => DIGITS[SUPERSCRIPTS.indexOf(digit)]).join("");
}

// Parses `input` as a number, or returns NaN.
function parseNumber(input) {
  const text = input
    .toLowerCase()
    .replace(/[\s_]/g, "")
    .replaceAll("−", "-")
    .replaceAll("**", "^")
    .replace(POWER, (power) => "^" + toAsciiDigits(power));
  if (/^[-+]?(∞|\.?inf|infinity)$/.test(text)) return text[0] === "-" ? -Infinity : Infinity;
  const [, first, percent, sign, second] = text.match(NUMBER) ?? [];
  let number = Number(first);
  if (percent) number /= 100;
  if (sign === "/") number /= Number(second);
  if (sign === "^") number **= Number(second);
  return Number.isFinite(number) ? number : NaN;
}

// Rewrites "≤" and "=<" as "<=", likewise the other comparisons, and drops a leading "=".
function normalizeOperators(text) {
  const ascii = text.replace(/[≤≥≠−]/g, (sign) => OPERATOR_ALIASES[sign]);
  return ascii.replace(/=+([<>])=?/g, "$1=").replace(/^\s*=+/, "").trim();
}

// Lowercases `text`, and removes its whitespace and quotes.
function normalizeText(text) {
  return text.toLowerCase().replace(/[\s"']/g, "");
}

// The parts between commas, where those inside brackets or quotes do not count.
function splitAtCommas(text) {
  const parts = [""];
  let depth = 0;
  let quoted = false;
  for (const character of text) {
    if (character === '"') quoted = !quoted;
    else if ("[{(".includes(character) && !quoted) depth++;
    else if ("]})".includes(character) && !quoted) depth--;
    if (character === "," && depth === 0 && !quoted) parts.push("");
    else parts[parts.length - 1] += character;
  }
  return parts.map((part) => part.trim());
}

// A range or a run of bounds, as pairs of a sign and a number. Empty if the text is neither.
function parseBounds(text) {
  const ends = text.split(/\.\.+|…|–|\bto\b|(?<=\d)\s*-\s*(?=[\d.])/);
  let rawBounds = [];
  if (/^[<>]/.test(text)) rawBounds = [...text.matchAll(/([<>]=?)([^<>]*)/g)].map((m) => m.slice(1));
  else if (ends.length === 2) rawBounds = [[">=", ends[0]], ["<=", ends[1]]];
  const bounds = rawBounds.map(([sign, end]) => [sign, parseNumber(end)]);
  return bounds.some(([, end]) => Number.isNaN(end)) ? [] : bounds;
}

// A column's cells, as displayed texts and as exact numbers, which are NaN for other values.
// `isMeasured` is true for results, whose bounds are exact, and false for parameters.
class ColumnValues {
  constructor(texts, numbers, isMeasured = false) {
    Object.assign(this, { numbers, isMeasured });
    // The filter "<1%" is a bound, although a small share is also displayed as that text.
    this.texts = isMeasured ? texts.map((text) => text.replace(/^[<>].*/, "")) : texts;
    this.normalizedTexts = this.texts.map(normalizeText);
  }

  // Whether each value matches the filter. Throws FilterSyntaxError.
  match(text) {
    if (this.texts.includes(text)) return this.texts.map((cell) => cell === text);
    const negated = text.match(/^(?:!=|≠)(.+)$/);
    if (negated) return this.match(negated[1].trim()).map((matches) => !matches);
    const parts = splitAtCommas(text).map((part) => this.matchClause(part));
    return this.texts.map((_, i) => parts.some((matches) => matches[i]));
  }

  matchClause(input) {
    // "=<pad>" may name the value "<pad>".
    const literal = [input, input.replace(/^=/, "")].find((text) => text && this.texts.includes(text));
    if (literal) return this.texts.map((cell) => cell === literal);
    const text = normalizeOperators(input);
    const number = this.findNearest(parseNumber(text));
    if (!Number.isNaN(number) && this.numbers.includes(number)) {
      return this.numbers.map((cell) => cell === number);
    }
    const value = normalizeText(input.replace(/^=+/, "")).replaceAll("−", "-");
    for (const spelling of [value, VALUE_ALIASES.get(value)]) {
      if (spelling && this.normalizedTexts.includes(spelling)) {
        return this.normalizedTexts.map((cell) => cell === spelling);
      }
    }
    const resolveBound = (end) => (this.isMeasured ? end : this.findNearest(end));
    const bounds = parseBounds(text).map(([sign, end]) => [COMPARISONS[sign], resolveBound(end)]);
    if (bounds.length) {
      return this.numbers.map((cell) => bounds.every(([compare, end]) => compare(cell, end)));
    }
    if (!Number.isNaN(number)) return this.texts.map(() => false);
    throw new FilterSyntaxError(`“${input}” is not one of its values, a number, a bound or a range`);
  }

  // Returns the value nearest to `number` within MATCH_TOLERANCE, or else `number`.
  findNearest(number) {
    if (Number.isInteger(number) || !Number.isFinite(number)) return number;
    const distance = (value) => Math.abs(value - number);
    const close = this.numbers.filter((cell) => distance(cell) <= MATCH_TOLERANCE * Math.abs(number));
    return close.sort((a, b) => distance(a) - distance(b))[0] ?? number;
  }
}
