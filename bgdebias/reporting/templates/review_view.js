// Rendering. Names are inserted only as text nodes, so they cannot inject markup.

const getElement = (id) => document.getElementById(id);
const formatCount = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const formatLabels = (labels) => labels.join(" + ") || "none of the classes";
let currentIndex = 0;
let playingClip = null;

function createElement(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

function showMessage(text) {
  getElement("message").textContent = text;
}

// Give each class the first free letter of its name, so that its hotkey is mostly stable between rounds.
function assignHotkeys(classes) {
  const freeKeys = new Set("1234567890abcdefghijklmnopqrstuvwxyz");
  const keys = new Map();
  for (const name of classes) {
    const key = [...name.normalize("NFD").toLowerCase(), ...freeKeys].find((letter) => freeKeys.has(letter));
    freeKeys.delete(key);
    keys.set(name, key ?? "");
  }
  return keys;
}

// Return [CSS class, short text for the clip list, sentence for the main panel].
function getClipStatus(clip) {
  const annotation = getAnnotation(clip.id);
  const labels = getLabels(clip.id);
  if (labels && clip.isSuspectedError && !annotation?.labels) {
    const sentence = `You said ${formatLabels(labels)}, but the model would say ${formatLabels(clip.predictedClasses)}. Enter keeps your label.`;
    return ["suspected-error", `${formatLabels(labels)}: doubted`, sentence];
  }
  if (labels) return ["labeled", formatLabels(labels), `Your label: ${formatLabels(labels)}`];
  if (clip.predictedClasses.length) {
    const sentence = `The model guesses ${formatLabels(clip.predictedClasses)}. It is not a label until you press Enter.`;
    return annotation
      ? ["skipped", "skipped", sentence]
      : ["predicted", `${formatLabels(clip.predictedClasses)}?`, sentence];
  }
  if (annotation) return ["skipped", "skipped", "Skipped. It stays out of the table."];
  const hasOnlyBlankClass = listClasses().length < 2;
  return [
    "pending",
    "no label",
    hasOnlyBlankClass ? "Press + to add your first class." : "Press the key of its class.",
  ];
}

function playPreview(clip) {
  if (playingClip === clip) return;
  playingClip = clip;
  const video = getElement("preview");
  URL.revokeObjectURL(video.src);
  // Safari seeks in a blob, but not in a data URL.
  const bytes = Uint8Array.from(atob(clip.preview), (letter) => letter.charCodeAt(0));
  video.src = URL.createObjectURL(new Blob([bytes], { type: "video/mp4" }));
}

function buildClipList(onClick) {
  page.clips.forEach((clip, index) => {
    const icon = createElement("img", { src: `data:image/jpeg;base64,${clip.icon}`, alt: "" });
    const name = createElement("span", { className: "muted" }, clip.name);
    getElement("clips").append(
      createElement("button", { onclick: () => onClick(index), tabIndex: -1 }, icon, createElement("span"), name),
    );
  });
}

function renderClipList() {
  page.clips.forEach((clip, index) => {
    const row = getElement("clips").children[index];
    const [className, textContent] = getClipStatus(clip);
    Object.assign(row.children[1], { className, textContent });
    row.setAttribute("aria-current", index === currentIndex);
  });
  getElement("clips").children[currentIndex].scrollIntoView({ block: "nearest" });
}

function renderClassButtons(clip, rows) {
  const counts = new Map();
  for (const name of rows.flatMap((row) => row.labels))
    counts.set(normalizeClassName(name), (counts.get(normalizeClassName(name)) ?? 0) + 1);
  const labels = getLabels(clip.id) ?? [];
  const buttons = [...assignHotkeys(listClasses())].map(([name, key]) => {
    const count = createElement(
      "span",
      { className: "muted", title: "Clips with this label" },
      counts.get(normalizeClassName(name)) ?? 0,
    );
    const button = createElement(
      "button",
      { value: name },
      createElement("kbd", {}, key),
      createElement("span", {}, name),
      count,
    );
    button.setAttribute("aria-pressed", Boolean(findClass(name, labels)));
    button.classList.toggle("suggested", clip.predictedClasses.includes(name) && !getAnnotation(clip.id)?.labels);
    return button;
  });
  getElement("classes").replaceChildren(...buttons);
}

function renderProgress(rows) {
  const done = page.clips.filter((clip) => getAnnotation(clip.id)).length;
  const unsaved = listUnsavedAnnotations().length;
  Object.assign(getElement("progress-bar"), { max: page.clips.length, value: done });
  getElement("progress").textContent = `${done} of ${formatCount(page.clips.length, "clip")} done`;
  getElement("unsaved").textContent =
    `${formatCount(rows.length, "clip")} labelled in all` + (unsaved ? `, ${unsaved} not saved yet` : "");
  getElement("no-storage").hidden = isStorageAvailable;
}

function renderPage() {
  const clip = page.clips[currentIndex];
  const rows = listLabeledRows();
  const [className, , textContent] = getClipStatus(clip);
  playPreview(clip);
  getElement("name").textContent = clip.name;
  getElement("details").textContent = clip.details.join(" · ");
  getElement("original").href = clip.link;
  Object.assign(getElement("status"), { className, textContent });
  getElement("confirm").disabled = !getLabels(clip.id) && !clip.predictedClasses.length;
  renderClipList();
  renderClassButtons(clip, rows);
  renderProgress(rows);
}
