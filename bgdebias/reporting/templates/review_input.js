// Keyboard and button handlers, and initialization.

const undoStack = []; // of {index, revert}
const getCurrentClip = () => page.clips[currentIndex];
const findFirstPendingIndex = () => page.clips.findIndex((clip) => !getAnnotation(clip.id));

function goToClip(index) {
  currentIndex = Math.max(0, Math.min(index, page.clips.length - 1));
  renderPage();
}

function annotateClip(labels) {
  const clip = getCurrentClip();
  const previous = getAnnotation(clip.id);
  undoStack.push({ index: currentIndex, revert: () => setAnnotation(clip, previous?.labels ?? null, !previous) });
  setAnnotation(clip, labels);
  showMessage(`${clip.name}: ${labels ? formatLabels(labels) : "no new label"}`);
}

// After the last clip, go to the first one without an annotation.
function advanceToNextClip() {
  const isLast = currentIndex === page.clips.length - 1;
  if (findFirstPendingIndex() < 0) showMessage("Every clip is done. Save the table.");
  goToClip(isLast && findFirstPendingIndex() >= 0 ? findFirstPendingIndex() : currentIndex + 1);
}

function selectClass(name, isToggle) {
  if (!isToggle) {
    annotateClip([name]);
    return advanceToNextClip();
  }
  const labels = getLabels(getCurrentClip().id) ?? [];
  const others = labels.filter((label) => normalizeClassName(label) !== normalizeClassName(name));
  const toggled = others.length < labels.length ? others : [...labels, name];
  if (toggled.length) annotateClip(toggled);
  else if (!getExistingLabels(getCurrentClip().id)) annotateClip(null);
  else if (allowsEmptyLabels) annotateClip([]);
  else showMessage("Here each clip keeps one label. Press the key of another class, or that of blank.");
  renderPage();
}

function confirmLabels() {
  const { id, predictedClasses } = getCurrentClip();
  const labels = getLabels(id) ?? (predictedClasses.length ? predictedClasses : null);
  if (!labels) return showMessage("There is nothing to confirm. Press the key of a class, or Space to skip.");
  annotateClip(labels);
  advanceToNextClip();
}

function skipClip() {
  if (!getAnnotation(getCurrentClip().id)) annotateClip(null);
  advanceToNextClip();
}

function undoLastStep() {
  const step = undoStack.pop();
  if (!step) return showMessage("There is nothing to undo.");
  step.revert();
  showMessage("Undone.");
  goToClip(step.index);
}

function setClassFormVisible(isVisible) {
  getElement("new-class").hidden = !isVisible;
  getElement("new-name").value = "";
  if (isVisible) getElement("new-name").focus();
  else document.activeElement.blur();
}

function addClass(event) {
  event.preventDefault();
  const name = getElement("new-name").value.replace(/\s+/g, " ").trim();
  setClassFormVisible(false);
  if (!name) return;
  if (!findClass(name)) {
    undoStack.push({ index: currentIndex, revert: () => setStoredItem(`class ${name}`, undefined) });
    setStoredItem(`class ${name}`, { video: getCurrentClip().video, order: listClasses().length });
  }
  const key = assignHotkeys(listClasses()).get(findClass(name));
  showMessage(key ? `${findClass(name)} has the key ${key.toUpperCase()}.` : `No key is left for ${name}. Click it.`);
  renderPage();
}

function saveTable() {
  const rows = listLabeledRows();
  if (!rows.length) return showMessage("There is no label to save yet.");
  downloadFile(page.tableName, formatCsv(rows));
  markSaved();
  showMessage(
    `${page.tableName} is among your downloads, with ${formatCount(rows.length, "clip")}. bgdebias fit and bgdebias learn read it.`,
  );
  renderPage();
}

const goToPreviousClip = () => goToClip(currentIndex - 1);
const goToNextClip = () => goToClip(currentIndex + 1);
const openClassForm = () => setClassFormVisible(true);
const NAVIGATION_ACTIONS = {
  ArrowLeft: goToPreviousClip,
  ArrowUp: goToPreviousClip,
  ArrowRight: goToNextClip,
  ArrowDown: goToNextClip,
};
const KEY_ACTIONS = {
  ...NAVIGATION_ACTIONS,
  Enter: confirmLabels,
  " ": skipClip,
  Backspace: undoLastStep,
  "+": openClassForm,
  "=": openClassForm,
};
const CONTROL_KEY_ACTIONS = { s: saveTable, z: undoLastStep };

// Fall back to the physical key, since Shift and French or Russian layouts change `event.key`.
function getHotkey(event) {
  if (/^[a-z0-9]$/i.test(event.key)) return event.key.toLowerCase();
  return /^(?:Digit|Key)(.)$/.exec(event.code)?.[1].toLowerCase();
}

function getKeyAction(event) {
  if (event.altKey) return undefined;
  const isTyping = !getElement("new-class").hidden;
  if (event.ctrlKey || event.metaKey) {
    const action = event.shiftKey ? undefined : CONTROL_KEY_ACTIONS[getHotkey(event)];
    return isTyping && action === undoLastStep ? undefined : action; // In the form, Ctrl+Z undoes typing.
  }
  if (isTyping) return event.key === "Escape" ? () => setClassFormVisible(false) : undefined;
  // Enter and Space activate an element that was focused with Tab.
  if (event.target.matches("button, a") && ["Enter", " "].includes(event.key)) return undefined;
  if (event.key in KEY_ACTIONS && !event.code.startsWith("Digit")) return KEY_ACTIONS[event.key];
  const [name] = [...assignHotkeys(listClasses())].find(([, key]) => key === getHotkey(event)) ?? [];
  return name === undefined ? KEY_ACTIONS[event.key] : () => selectClass(name, event.shiftKey);
}

document.addEventListener("keydown", (event) => {
  const action = getKeyAction(event);
  if (!action) return;
  event.preventDefault();
  if (!event.repeat || event.key in NAVIGATION_ACTIONS) action(); // Auto-repeat must not label unseen clips.
});
// A button that was clicked must not keep the focus, or Enter would press it again.
document.addEventListener("mousedown", (event) => event.target.closest("button, a") && event.preventDefault());
window.addEventListener("storage", () => {
  if (isStorageAvailable) loadStoredItems();
  renderPage();
});
window.addEventListener(
  "beforeunload",
  (event) => !isStorageAvailable && listUnsavedAnnotations().length && event.preventDefault(),
);

const BUTTON_ACTIONS = {
  confirm: confirmLabels,
  skip: skipClip,
  undo: undoLastStep,
  add: openClassForm,
  back: goToPreviousClip,
  forward: goToNextClip,
  save: saveTable,
  cancel: () => setClassFormVisible(false),
};
for (const [id, action] of Object.entries(BUTTON_ACTIONS)) getElement(id).onclick = action;
getElement("new-class").onsubmit = addClass;
getElement("classes").onclick = (event) => {
  const button = event.target.closest("button");
  if (button) selectClass(button.value, event.shiftKey);
};
getElement("preview").onclick = ({ target }) => (target.paused ? target.play() : target.pause());
getElement("preview").onerror = () => (getElement("no-video").hidden = false);
getElement("preview").onplaying = () => (getElement("no-video").hidden = true);

loadStoredItems();
buildClipList(goToClip);
goToClip(findFirstPendingIndex());
