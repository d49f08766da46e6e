// This module reads the input's values from text, as people type it and as spreadsheets copy it.

import { Refusal } from "./api.js";

export const withPlainMinus = (text) => text.replace(/[−–]/g, "-");

/** Return the pattern of a number with this decimal mark, whose thousands may be set off by `groupMark`. */
function numberPattern(decimalMark, groupMark) {
  const whole = `(\\d*|[1-9]\\d{0,2}([${groupMark}\\s'’]\\d{3})+)`;
  return new RegExp(`^[+-]?(?=[${decimalMark}]?\\d)${whole}([${decimalMark}]\\d*)?(e[+-]?\\d+)?$`, "i");
}

const PATTERNS = { ".": numberPattern(".", ","), ",": numberPattern(",", ".") };

/** Return a number as a tensor's list spells it, or undefined if the text is not one. */
export function readNumber(word, decimalMark = ".") {
  const text = withPlainMinus(word);
  if (/^[+-]?nan$/i.test(text)) return "NaN";
  if (/^[+-]?(inf|infinity|∞)$/i.test(text)) return text.startsWith("-") ? "-Infinity" : "Infinity";
  if (!PATTERNS[decimalMark].test(text)) return undefined;
  const number = Number(text.replace(new RegExp(`[^-+\\de${decimalMark}]`, "gi"), "").replace(",", "."));
  return Number.isFinite(number) ? number : undefined;
}

const isNumber = (text) => readNumber(text, ".") !== undefined || readNumber(text, ",") !== undefined;
const isRectangle = (rows) => rows.every(({ length }) => length === rows[0].length);
const unquoted = (text) => text.trim().replace(/^"(.*)"$/, "$1");
const linesOf = (text) => text.split(/\r\n?|\n/);

function refusal({ text, row, column }, cause) {
  const shown = text.length > 20 ? `${text.slice(0, 20)}…` : text;
  return new Refusal(`row ${row}, column ${column}${text && `, "${shown}",`} ${cause}`, "input");
}

/** Return each line's cells as `{text, row, column}`, counted from 1 as in a spreadsheet. */
const cellsOf = (lines, split) =>
  lines.map((line, row) =>
    split(line).map((text, column) => ({ text: unquoted(text), row: row + 1, column: column + 1 })),
  );

/** Split a spreadsheet's block at tabs only, so that no cell moves. Blank rows and columns around it are dropped. */
function blockRows(lines) {
  const rows = cellsOf(lines, (line) => line.split("\t"));
  const [top, bottom, left, right] = rows
    .flat()
    .filter(({ text }) => text)
    .reduce(
      ([top, , left, right], { row, column }) => [top || row, row, Math.min(left, column), Math.max(right, column)],
      [0, 0, Infinity, 0],
    );
  return rows
    .slice(top - 1, bottom)
    .filter(([{ row }]) => left === right || /[^ ]/.test(lines[row - 1])) // An empty line may set off a volume's slices.
    .map((cells) =>
      Array.from(
        { length: right - left + 1 },
        (_, at) => cells[left - 1 + at] ?? { text: "", row: cells[0].row, column: left + at },
      ),
    );
}

/** Split typed text. A comma between two digits may part two numbers or belong to one, so both readings are tried. */
function typedRows(lines, expectedCount) {
  const splitAt = (marks) => cellsOf(lines, (line) => line.split(marks).filter(Boolean)).filter(({ length }) => length);
  const [parted, joined] = [splitAt(/[\s,;[\]]/), splitAt(/[\s;[\]]|(?<!\d),|,(?!\d)/)];
  const withCommas = joined.flat().filter(({ text }) => text.includes(","));
  const mayBeNumbers = withCommas.every(({ text }) => isNumber(text)) && !lines.join().includes("[");
  if (!withCommas.length || !mayBeNumbers) return parted;
  if (isRectangle(parted) !== isRectangle(joined)) return isRectangle(parted) ? parted : joined;
  const fitting = [parted, joined].find((rows) => rows.flat().length === expectedCount);
  if (fitting) return fitting;
  throw refusal(withCommas[0], "may be one number or two; write a decimal point, or a space after the comma");
}

/** Return the cells' numbers. They all have the same decimal mark, so one clear cell settles it for the others. */
function numbersOf(cells) {
  const bad = cells.find(({ text }) => !isNumber(text));
  if (bad) throw refusal(bad, bad.text ? "is not a number" : "is blank; write nan for a missing value");
  const [withPoints, withCommas] = [".", ","].map((mark) => cells.map(({ text }) => readNumber(text, mark)));
  const [needsComma, needsPoint] = [withPoints, withCommas].map((numbers) => cells[numbers.indexOf(undefined)]);
  if (needsComma && needsPoint) {
    throw refusal(needsComma, `has a decimal comma, but row ${needsPoint.row}, column ${needsPoint.column} does not`);
  }
  const unclear = !needsComma && !needsPoint && cells.find(({ text }) => text.includes(","));
  if (unclear) {
    const readings = [".", ","].map((mark) => readNumber(unclear.text, mark));
    throw refusal(unclear, `may mean ${readings.join(" or ")}; write one of those`);
  }
  return needsComma ? withCommas : withPoints;
}

/** Return the text's cells by row, and `[rows, columns]` if it has a shape. One typed line is only a list. */
export function readTable(text, expectedCount) {
  if (!text.trim()) return { rows: [], shape: null };
  const [lines, hasTabs] = [linesOf(text), text.includes("\t")];
  let rows = hasTabs ? blockRows(lines) : typedRows(lines, expectedCount);
  const isColumn =
    rows.length > 1 && rows.every(([first, second]) => !second && first.text === lines[first.row - 1].trim());
  if (isColumn) rows = blockRows(lines); // A blank line in a column is a blank cell.
  const hasShape = hasTabs || (rows.length > 1 && isRectangle(rows));
  return { rows, shape: hasShape ? [rows.length, rows[0].length] : null };
}

export const valuesOf = ({ rows }) => numbersOf(rows.flat());

/** Return the clipboard's text if it holds values, or else null. A spreadsheet also copies a picture of its cells. */
export function pastedValues(clipboard) {
  const text = clipboard.getData("text/plain");
  if (!text.trim()) return null;
  if (text.includes("\t")) return text;
  // A column has no tabs. It is given some, so that the commas and spaces in its cells are not taken for separators.
  if (/<table\b/i.test(clipboard.getData("text/html"))) return linesOf(text).join("\t\n") + "\t";
  const isNumbers = (line) => /\w/.test(line) && line.split(/[\s,;[\]]/).every((word) => !word || isNumber(word));
  return linesOf(text).some(isNumbers) ? text : null;
}
