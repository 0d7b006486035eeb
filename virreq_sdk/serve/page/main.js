// What the user's gestures mean. The server holds the trees; this page holds only the selection.

import { call, fileUrl } from "./api.js";
import { byId, element, isTyping } from "./dom.js";
import * as stage from "./stage.js";
import * as tree from "./tree.js";

const NOTICE_SECONDS = 7;
const HINTS = {
  scene: { Click: "an object", Drag: "a box around one", Scroll: "to zoom", "Right-drag": "to pan", "Hold .": "to hide masks" },
  region: { Click: "inside it for one instance", Type: "its parts to split it", Esc: "goes back to the picture" },
  instance: { "Shift-click": "to add or cut a piece", Drag: "a better box", Type: "its parts to split it", Esc: "when done" },
};

const labels = byId("labels");
const thumbnails = new Map(); // by scene id
const lastAsked = new Map(); // the labels by path, to offer again on the next car or the next photograph
let scene = null, selectedId = 0, queue = Promise.resolve(), pending = 0, noticeTimer;

const nodeOf = (id) => scene?.nodes.find((node) => node.id === id) ?? null;
const pathKey = (node) => JSON.stringify(node?.path ?? []);
const sceneUrl = (rest = "") => `api/scenes/${scene.id}${rest}`;

function notify(text, bad = false) {
  Object.assign(byId("notice"), { textContent: text, className: bad ? "bad" : "", hidden: false });
  clearTimeout(noticeTimer);
  noticeTimer = setTimeout(() => (byId("notice").hidden = true), 1000 * NOTICE_SECONDS);
}

// Work runs in the order in which it was asked for, so a quick second click sees the answer to the first.
function later(doing, work) {
  document.body.ariaBusy = ++pending > 0;
  queue = queue.then(async () => {
    Object.assign(byId("busy"), { textContent: doing, hidden: !doing });
    try {
      await work();
    } catch (error) {
      notify(error.message, true);
    }
    byId("busy").hidden = true;
    stage.showWaiting(null);
    document.body.ariaBusy = --pending > 0;
  });
}

// Showing

function show(view, select = selectedId) {
  scene = view;
  document.body.classList.remove("empty");
  document.title = `${scene.name} · virreq`;
  byId("undo").disabled = !scene.can_undo;
  byId("redo").disabled = !scene.can_redo;
  byId("teach").disabled = byId("download-coco").disabled = !scene.nodes.length;
  tree.show(scene);
  choose(select);
}

function choose(id) {
  const node = nodeOf(id);
  selectedId = node?.id ?? 0;
  stage.show(scene, node);
  tree.select(selectedId);
  byId("target").textContent = node ? node.path.join(" › ") : "the picture";
  byId("find-each").disabled = node?.kind !== "region" || scene.nodes.some(({ parent }) => parent === node.id);
  labels.placeholder = lastAsked.get(pathKey(node)) ?? (node ? "its parts, with commas between" : "person, sky, road…");
  const hints = Object.entries(HINTS[node?.kind ?? "scene"]);
  byId("hint").replaceChildren(...hints.flatMap(([key, text], i) => [i ? "  ·  " : "", element("kbd", {}, key), ` ${text}`]));
}

function hover(id) {
  stage.highlight(id);
  tree.highlight(id);
}

function showHealth({ untrained, taught_from: count }) {
  byId("untrained").hidden = !untrained;
  byId("taught").hidden = !count;
  byId("taught-count").textContent = `Taught from ${count} photograph${count === 1 ? "" : "s"}`;
}

async function showStrip() {
  const all = await call("GET", "api/scenes");
  for (const { id } of all) {
    if (!thumbnails.has(id)) thumbnails.set(id, await fileUrl(`api/scenes/${id}/image?side=160`));
  }
  const thumb = ({ id, name }) => {
    const onclick = () => later("Opening", async () => enter(await call("GET", `api/scenes/${id}`)));
    const picture = element("img", { src: thumbnails.get(id), alt: name });
    return element(
      "div",
      { className: "thumb" },
      element("button", { title: name, ariaCurrent: id === scene?.id, onclick }, picture),
      element("button", { className: "close", ariaLabel: `Close ${name}`, onclick: () => later("", () => close(id)) }, "×"),
    );
  };
  byId("strip").replaceChildren(...all.map(thumb));
  byId("strip").querySelector("[aria-current=true]")?.scrollIntoView({ inline: "nearest", block: "nearest" });
}

// Photographs

async function enter(view) {
  const photo = byId("photo"), old = photo.src;
  photo.src = await fileUrl(`api/scenes/${view.id}/image`);
  URL.revokeObjectURL(old);
  history.replaceState(null, "", `#${view.id}`);
  show(view, 0);
  await showStrip();
  if (!view.nodes.length) labels.focus();
  if (!view.nodes.length && !view.can_redo && lastAsked.has(pathKey(null))) await decompose(0, lastAsked.get(pathKey(null)));
  call("POST", sceneUrl("/prepare")).catch(() => {}); // a click would report what is wrong
}

async function enterSome(wanted) {
  const all = await call("GET", "api/scenes"), next = all.find(({ id }) => id === wanted) ?? all.at(-1);
  if (next) return enter(await call("GET", `api/scenes/${next.id}`));
  scene = null;
  byId("marks").replaceChildren();
  document.body.classList.add("empty");
}

async function close(id) {
  const { edited, name } = await call("GET", `api/scenes/${id}`);
  if (edited && !confirm(`Close ${name}? Its corrections are lost unless you have downloaded its tree.`)) return;
  await call("DELETE", `api/scenes/${id}`);
  URL.revokeObjectURL(thumbnails.get(id));
  await (id === scene.id ? enterSome() : showStrip());
}

// A saved tree goes with the photograph whose name it starts with, or else with the one that is shown.
function openFiles(files) {
  const trees = files.filter((file) => /\.json$/i.test(file.name)), photos = files.filter((file) => !trees.includes(file));
  const views = [];
  for (const photo of photos) {
    later(`Opening ${photo.name}`, async () => {
      views.push(await call("POST", `api/scenes?name=${encodeURIComponent(photo.name)}`, photo));
    });
  }
  for (const file of trees) {
    later(`Opening ${file.name}`, async () => {
      const owner = views.find(({ name }) => file.name.startsWith(name)) ?? views[0] ?? scene;
      if (!owner) throw new Error("A tree needs its photograph: open both together");
      Object.assign(owner, await call("PUT", `api/scenes/${owner.id}/tree`, file));
      if (owner === scene) show(owner, 0);
    });
  }
  later("Looking", () => views.length && enter(views[0]));
}

function download(kind, suffix) {
  later("Preparing the file", async () => {
    const href = await fileUrl(sceneUrl(`/${kind}`));
    element("a", { href, download: scene.name + suffix }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
  });
}

// Requests

async function change(method, path, body, selectFound = false) {
  const view = await call(method, sceneUrl(path), body);
  byId("notice").hidden = true;
  show(view, selectFound && view.found.length ? view.found[0] : selectedId);
  return view;
}

async function decompose(id, text) {
  const { missing } = await change("POST", `/nodes/${id}/decompose`, { labels: text });
  lastAsked.set(pathKey(nodeOf(id)), text);
  choose(selectedId);
  if (missing.length) notify(`Not found: ${missing.join(", ")}`);
}

// A new instance takes the name that is typed, or else that of the region under it.
async function probe(where, point) {
  const under = stage.nodesAt(point), selected = nodeOf(selectedId);
  const typed = labels.value.includes(",") ? "" : labels.value.trim();
  const region = under.find((node) => node.kind === "region");
  let parent = under.includes(selected) && (typed || selected.kind === "region") ? selected : null;
  // A part stays inside its region, but a whole object is not cut to a region that may be coarse.
  if (!parent && !typed && region?.parent && where.point) parent = region;
  const label = typed || (parent || region?.parent ? null : region?.label);
  const { found } = await change("POST", `/nodes/${parent?.id ?? 0}/probe`, { ...where, label }, true);
  if (!found.length) notify("No object there. Try dragging a box around it.");
  else if (typed) labels.value = "";
}

function onClick(point, { shiftKey, altKey }) {
  labels.blur();
  if (!point) return later("", () => choose(0));
  later("Outlining", async () => {
    const selected = nodeOf(selectedId), [top] = stage.nodesAt(point);
    stage.showWaiting(point);
    if (shiftKey || altKey) {
      if (selected?.kind !== "instance") return notify("Click an object first, then shift-click to correct it.");
      const side = altKey || stage.holds(selected, point) ? "exclude" : "include";
      return change("POST", `/nodes/${selected.id}/refine`, { [side]: [point] });
    }
    if (top?.kind === "instance" && !labels.value.trim()) return choose(top.id);
    return probe({ point }, point);
  });
}

function overlap([ax0, ay0, ax1, ay1], [bx0, by0, bx1, by1]) {
  const shared = Math.max(0, Math.min(ax1, bx1) - Math.max(ax0, bx0)) * Math.max(0, Math.min(ay1, by1) - Math.max(ay0, by0));
  return shared / Math.min((ax1 - ax0) * (ay1 - ay0), (bx1 - bx0) * (by1 - by0));
}

// A box that is mostly the selected instance's corrects it. Any other finds a new one.
function onBox(box) {
  labels.blur();
  later("Outlining", () => {
    const selected = nodeOf(selectedId), centre = [(box[0] + box[2]) / 2, (box[1] + box[3]) / 2].map(Math.floor);
    stage.showWaiting(centre);
    const corrects = selected?.kind === "instance" && !labels.value.trim() && overlap(box, selected.box) > 0.5;
    return corrects ? change("POST", `/nodes/${selected.id}/refine`, { box }) : probe({ box }, centre);
  });
}

async function findEach() {
  const { found } = await change("POST", `/nodes/${selectedId}/instances`);
  notify(`Found ${found.length || "none"}.`);
}

async function teach() {
  const examples = (await call("GET", "api/scenes")).filter((each) => each.edited || each.taught || each.id === scene.id);
  showHealth(await call("PUT", "api/teaching", { scenes: examples.map(({ id }) => id) }));
  // Names that were given by renaming or clicking are asked of the next photograph too.
  const asked = lastAsked.get(pathKey(null))?.split(/(?<!\\),/) ?? [];
  const own = scene.nodes.filter((node) => !node.parent && node.origin === "user" && node.label !== "object");
  const spoken = (text) => text.split(/(?<!\\)\|/)[0].replaceAll("_", " ").trim().toLowerCase();
  const texts = [...own.map((node) => node.label.replace(/[[\],|*\\]/g, "\\$&")), ...asked];
  const unique = [...new Map(texts.map((text) => [spoken(text), text.trim()])).values()].filter(Boolean);
  if (unique.length) lastAsked.set(pathKey(null), unique.join(", "));
  notify("Learned. The next photograph will benefit.");
}

const remove = (node) => later("", () => change("DELETE", `/nodes/${node.id}`));
const step = (way) => later("", () => change("POST", `/${way}`));

// Wiring

stage.listen({ onClick, onBox, onHover: hover });
tree.listen({
  onHover: hover,
  onSelect: choose,
  onDelete: remove,
  onRename: (node, label) => later("", () => change("PATCH", `/nodes/${node.id}`, { label })),
});

byId("ask").onsubmit = (event) => {
  event.preventDefault();
  const text = labels.value.trim() || lastAsked.get(pathKey(nodeOf(selectedId)));
  if (!text) return labels.focus();
  later("Looking", async () => {
    await decompose(selectedId, text);
    if (labels.value.trim() === text) labels.value = "";
  });
};

const buttons = {
  open: () => byId("files").click(),
  choose: () => byId("files").click(),
  undo: () => step("undo"),
  redo: () => step("redo"),
  fit: stage.fit,
  "zoom-in": () => stage.zoom(1.5),
  "zoom-out": () => stage.zoom(1 / 1.5),
  "download-tree": () => download("tree", ".json"),
  "download-coco": () => download("coco", ".coco.zip"),
  "find-each": () => later("Finding each one", findEach),
  teach: () => later("Learning", teach),
  forget: () => later("", async () => showHealth(await call("DELETE", "api/teaching"))),
  "save-taught": () => later("Saving", async () => notify(`Saved in ${(await call("POST", "api/teaching/save")).folder}`)),
};
for (const [id, act] of Object.entries(buttons)) byId(id).onclick = () => act();

addEventListener("keydown", (event) => {
  if (!scene || byId("sign-in").open) return;
  const node = nodeOf(selectedId), ids = [0, ...scene.nodes.map(({ id }) => id)];
  const move = (by) => choose(ids[ids.indexOf(selectedId) + by] ?? selectedId);
  const recall = () => (labels.value ||= lastAsked.get(pathKey(node)) ?? "");
  const always = { Escape: () => (labels.blur(), choose(0)), ...(event.target === labels && { ArrowUp: recall }) };
  const withControl = { z: () => step(event.shiftKey ? "redo" : "undo"), y: buttons.redo };
  const plain = {
    ...{ ArrowDown: () => move(1), ArrowUp: () => move(-1) },
    ...{ 0: buttons.fit, "+": buttons["zoom-in"], "=": buttons["zoom-in"], "-": buttons["zoom-out"] },
    ...(node && { Delete: () => remove(node), Backspace: () => remove(node), F2: () => tree.startRenaming(node) }),
  };
  const control = event.ctrlKey || event.metaKey;
  const own = control ? !(isTyping(event) && event.target.value) && withControl[event.key.toLowerCase()] : !isTyping(event) && plain[event.key];
  const act = always[event.key] ?? own;
  if (!control && !isTyping(event) && /^\p{L}$/u.test(event.key)) labels.focus(); // just start typing
  if (!act) return;
  event.preventDefault();
  act();
});

byId("files").onchange = ({ target }) => {
  openFiles([...target.files]);
  target.value = "";
};
addEventListener("paste", ({ clipboardData }) => clipboardData.files.length && openFiles([...clipboardData.files]));
for (const type of ["dragover", "dragleave", "drop"]) {
  addEventListener(type, (event) => {
    event.preventDefault();
    document.body.classList.toggle("dropping", type === "dragover");
    if (type === "drop") openFiles([...event.dataTransfer.files]);
  });
}

later("", async () => {
  showHealth(await call("GET", "health"));
  await enterSome(location.hash.slice(1));
});
