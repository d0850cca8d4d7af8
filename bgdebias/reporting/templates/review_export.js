// CSV export. `fit` and `learn` must read back exactly the labels that the user gave.

// Return whether the readers would parse `name` in a `label` cell as exactly that one class.
function fitsLabelColumn(name, classes) {
  if (name.includes("|") || /^['[]/.test(name) || page.missingValueMarkers.includes(name) || /^[0-9]+\.0+$/.test(name))
    return false;
  const tokens = name
    .split(/[,;]/)
    .map((token) => token.trim())
    .filter(Boolean);
  return (
    !/[,;]/.test(name) ||
    !tokens.every((token) => findClass(token, classes) || /^\p{Nd}+$/u.test(normalizeClassName(token)))
  );
}

// Return the label columns as [header, getCell]: one `label` column if possible, or else a 0/1 column per class.
// The latter can hold any name. It also tells `learn` that a class has lost its last clip; a multi-label model
// would otherwise keep that class.
function makeLabelColumns(rows) {
  const used = [...new Set(rows.flatMap((row) => row.labels))];
  const classes = [...new Set([...used, ...page.labeledRows.flatMap((row) => row.labels)])];
  const isMultiLabel = page.isMultiLabel || rows.some((row) => row.labels.length !== 1);
  const losesClass = isMultiLabel && classes.length > used.length;
  if (losesClass || !used.every((name) => fitsLabelColumn(name, used))) {
    return classes.map((name) => [`label:${name}`, (row) => (row.labels.includes(name) ? "1" : "0")]);
  }
  return [["label", (row) => row.labels.join("|") || "[]"]]; // An empty cell would mean an unlabeled clip.
}

// Mirrors `write_rows` in data/table_io.py: an apostrophe prevents formula injection.
function escapeCell(text) {
  const safe = page.formulaPrefixes.some((start) => text.replace(/^'+/, "").startsWith(start)) ? `'${text}` : text;
  return /[",;\t\r\n]/.test(safe) ? `"${safe.replaceAll('"', '""')}"` : safe;
}

function formatCsv(rows) {
  const names = new Set([...page.columns, ...rows.flatMap((row) => Object.keys(row.cells))]);
  const [path, ...others] = [...names].map((name) => [
    name,
    (row) => row.cells[name] ?? (name === "split" ? "train" : ""),
  ]);
  const columns = [path, ...makeLabelColumns(rows), ...others];
  const lines = [columns.map(([name]) => name), ...rows.map((row) => columns.map(([, getCell]) => getCell(row)))];
  const text = lines.map((cells) => cells.map(escapeCell).join(",") + "\r\n").join("");
  return /\P{ASCII}/u.test(text) ? `\ufeff${text}` : text; // Excel needs the byte-order mark to read UTF-8.
}

function downloadFile(name, text) {
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob([text], { type: "text/csv" }));
  link.download = name;
  link.click();
}
