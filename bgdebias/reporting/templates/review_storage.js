// The user's annotations, persisted in localStorage. Model predictions are never stored.
//
// An annotation is {video, cells, labels, seen, isUndone}. Users' browsers hold these fields, so they keep their names.
// - `labels` is null for a skipped clip.
// - `cells` is the rest of the clip's row, so that it can be saved after the page is regenerated with other clips.
// - `seen` lists the label sets that tables have brought to this page or that it has saved, the latest last.
// - `isUndone` marks an annotation as absent. It is kept for `seen`, since a saved table may still have its label.
// Each annotation has its own storage key, so that two tabs do not overwrite each other's work.

const STORAGE_PREFIX = `bgdebias review ${page.id} `;
const videoFingerprints = new Set(page.videos);
const existingRows = new Map(page.labeledRows.map((row) => [row.id, row]));
const rowsById = new Map([...page.clips, ...page.labeledRows].map((row) => [row.id, row]));
const storedItems = new Map(); // keyed by "clip ID" for an annotation, or "class NAME" for an added class
const allowsEmptyLabels = page.isMultiLabel || page.labeledRows.some((row) => row.labels.length !== 1);
let isStorageAvailable = true;

const hasSameLabels = (labels, others) =>
  JSON.stringify(labels && [...labels].sort()) === JSON.stringify(others && [...others].sort());
const compareNames = new Intl.Collator("en", { numeric: true }).compare;

function loadStoredItems() {
  try {
    const names = Object.keys(localStorage).filter((name) => name.startsWith(STORAGE_PREFIX));
    const stored = names.map((name) => [name.slice(STORAGE_PREFIX.length), JSON.parse(localStorage.getItem(name))]);
    storedItems.clear();
    for (const [name, item] of stored) {
      // A page at this path may once have shown other videos.
      if (videoFingerprints.has(item.video)) storedItems.set(name, item);
    }
  } catch {
    isStorageAvailable = false;
  }
}

function setStoredItem(name, item) {
  if (item) storedItems.set(name, item);
  else storedItems.delete(name);
  try {
    if (item) localStorage.setItem(STORAGE_PREFIX + name, JSON.stringify(item));
    else localStorage.removeItem(STORAGE_PREFIX + name);
  } catch {
    isStorageAvailable = false;
  }
}

function listStoredItems(kind) {
  return [...storedItems]
    .filter(([name]) => name.startsWith(`${kind} `))
    .map(([name, item]) => [name.slice(kind.length + 1), item]);
}

const getExistingLabels = (id) => existingRows.get(id)?.labels ?? null;

// Existing labels that are not in `seen` were edited elsewhere, such as in a spreadsheet, and override the annotation.
function getValidAnnotation(id) {
  const annotation = storedItems.get(`clip ${id}`);
  const existingLabels = getExistingLabels(id);
  if (!annotation || (existingLabels && !annotation.seen.some((labels) => hasSameLabels(labels, existingLabels))))
    return undefined;
  return annotation;
}

const getAnnotation = (id) => (getValidAnnotation(id)?.isUndone ? undefined : getValidAnnotation(id));
const getLabels = (id) => getAnnotation(id)?.labels ?? getExistingLabels(id);

function setAnnotation(clip, labels, isUndone = false) {
  const seen = getValidAnnotation(clip.id)?.seen ?? [getExistingLabels(clip.id)];
  setStoredItem(`clip ${clip.id}`, { video: clip.video, cells: clip.cells, labels, seen, isUndone });
}

// Includes annotations that were undone after they were saved.
function listUnsavedAnnotations() {
  return listStoredItems("clip").filter(
    ([id, annotation]) => getValidAnnotation(id) && !hasSameLabels(getLabels(id), annotation.seen.at(-1)),
  );
}

function markSaved() {
  for (const [id, annotation] of listUnsavedAnnotations())
    setStoredItem(`clip ${id}`, { ...annotation, seen: [...annotation.seen, getLabels(id)] });
}

// Return every labeled clip, from this round or an earlier one, as {cells, labels}.
function listLabeledRows() {
  const rows = new Map(existingRows);
  for (const [id, annotation] of listStoredItems("clip")) {
    const { cells } = rowsById.get(id) ?? annotation; // The videos may have moved since.
    if (getAnnotation(id)?.labels) rows.set(id, { cells, labels: annotation.labels });
  }
  return [...rows.values()].sort(
    ({ cells: one }, { cells: other }) => compareNames(one.filepath, other.filepath) || one.start - other.start,
  );
}

// Mirrors `normalize_class_name` in data/names.py.
function normalizeClassName(name) {
  const key = name
    .normalize("NFC")
    .toLowerCase()
    .replace(/[\s_-]+/g, "_")
    .replace(/^([0-9]+)\.0+$/, "$1");
  return key === "empty" ? "blank" : key;
}

const findClass = (name, classes = listClasses()) =>
  classes.find((known) => normalizeClassName(known) === normalizeClassName(name));

function listClasses() {
  const added = listStoredItems("class").sort(([, one], [, other]) => one.order - other.order);
  const used = listStoredItems("clip").flatMap(([id]) => getAnnotation(id)?.labels ?? []);
  const classes = [...page.classes];
  for (const name of new Set([...added.map(([name]) => name), ...used])) {
    if (!findClass(name, classes)) classes.push(name);
  }
  return classes;
}
