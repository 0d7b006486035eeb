// The picture: masks, tags, zoom and pan. It reports gestures in the image's pixels.

import { byId, coloured, element, isTyping } from "./dom.js";
import { outline } from "./outline.js";

const DRAG = 6; // screen pixels; less is a click
const MARGIN = { side: 20, bottom: 50 };
const MAX_SCALE = 40;
const MAX_TAGS = 80;

const stage = byId("stage"), masks = byId("masks"), rubber = byId("rubber");
const view = { x: 0, y: 0, scale: 1, fitted: true };
let scene = null, selected = null, waitingAt = null, hovered = null, spaceHeld = false;
let paths = new Map(); // by node id: its run lengths and its element
let topDown = [], uncovered = new Set(); // the nodes, and those whose tag would lie on nothing else

const svgPath = () => document.createElementNS("http://www.w3.org/2000/svg", "path");
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

function fittingScale() {
  const width = stage.clientWidth - 2 * MARGIN.side, height = stage.clientHeight - MARGIN.side - MARGIN.bottom;
  return Math.max(Math.min(width / scene.width, height / scene.height), 1e-4);
}

export function fit() {
  if (!scene) return;
  const scale = fittingScale();
  const y = (stage.clientHeight + MARGIN.side - MARGIN.bottom - scale * scene.height) / 2;
  Object.assign(view, { scale, x: (stage.clientWidth - scale * scene.width) / 2, y, fitted: true });
  place();
}

export function zoom(factor, [x, y] = [stage.clientWidth / 2, stage.clientHeight / 2]) {
  if (!scene) return;
  const scale = clamp(view.scale * factor, fittingScale() / 2, Math.max(MAX_SCALE, fittingScale()));
  const ratio = scale / view.scale;
  Object.assign(view, { scale, x: x - (x - view.x) * ratio, y: y - (y - view.y) * ratio, fitted: false });
  place();
}

function place() {
  const { x, y, scale } = view;
  const frame = { left: `${x}px`, top: `${y}px`, width: `${scale * scene.width}px`, height: `${scale * scene.height}px` };
  Object.assign(byId("canvas").style, frame);
  byId("fit").textContent = `${Math.round(100 * scale)}%`;
  drawMarks();
}

function mark(className, [x, y], ...children) {
  const made = element("div", { className }, ...children);
  Object.assign(made.style, { left: `${view.x + (x + 0.5) * view.scale}px`, top: `${view.y + (y + 0.5) * view.scale}px` });
  return made;
}

// Tags go to the node under the pointer, then to the largest, as long as they fit and do not collide.
function drawMarks() {
  const tagged = [];
  const fits = (node) => uncovered.has(node) && node.area * view.scale ** 2 > 1500;
  const rank = (node) => (node.id === hovered ? Infinity : node.area);
  for (const node of scene.nodes.filter((each) => each.id === hovered || fits(each)).sort((a, b) => rank(b) - rank(a))) {
    const apart = (other, axis) => Math.abs(node.anchor[axis] - other.anchor[axis]) * view.scale;
    const collides = (other) => apart(other, 1) < 22 && apart(other, 0) < 22 + 3.6 * (node.label + other.label).length;
    if (tagged.length < MAX_TAGS && !tagged.some(collides)) tagged.push(node);
  }
  byId("marks").replaceChildren(
    ...tagged.map((node) => coloured(mark("tag", node.anchor, node.label), node)),
    ...(selected?.include ?? []).map((point) => mark("point", point)),
    ...(selected?.exclude ?? []).map((point) => mark("point exclude", point)),
    ...(waitingAt ? [mark("ripple", waitingAt)] : []),
  );
}

export function show(shown, chosen) {
  const isNew = shown.id !== scene?.id, known = paths;
  [scene, selected, paths] = [shown, chosen, new Map()];
  const parents = new Set(scene.nodes.map((node) => node.parent)), inFocus = new Set([selected?.id ?? 0]);
  for (const node of scene.nodes) {
    let drawn = !isNew && known.get(node.id);
    if (drawn?.counts !== node.mask.counts) {
      drawn = { counts: node.mask.counts, path: svgPath() };
      drawn.path.setAttribute("d", outline(node.mask));
      drawn.path.dataset.node = node.id;
    }
    if (inFocus.has(node.parent)) inFocus.add(node.id);
    coloured(drawn.path, node).classList.toggle("split", parents.has(node.id));
    drawn.path.classList.toggle("aside", !inFocus.has(node.id));
    paths.set(node.id, drawn);
  }
  masks.setAttribute("viewBox", `0 0 ${scene.width} ${scene.height}`);
  topDown = stacked(0).reverse();
  masks.replaceChildren(...topDown.map((node) => paths.get(node.id).path).reverse());
  uncovered = new Set(topDown.filter((node) => topDown.find((other) => holds(other, node.anchor)) === node));
  if (selected) {
    const rim = masks.appendChild(svgPath());
    rim.setAttribute("d", paths.get(selected.id).path.getAttribute("d"));
    rim.classList.add("outline");
  }
  if (isNew) fit();
  else place();
}

// From the bottom up: parts lie on their owner, instances on regions, and small nodes on large ones.
function stacked(parent) {
  const children = scene.nodes.filter((node) => node.parent === parent);
  children.sort((a, b) => b.kind.localeCompare(a.kind) || b.area - a.area);
  return children.flatMap((node) => [node, ...stacked(node.id)]);
}

export function holds(node, [x, y]) {
  const [x0, y0, x1, y1] = node.box;
  if (x < x0 || x >= x1 || y < y0 || y >= y1) return false;
  return paths.get(node.id).path.isPointInFill(Object.assign(masks.createSVGPoint(), { x: x + 0.5, y: y + 0.5 }));
}

// The nodes at a pixel, topmost first.
export const nodesAt = (point) => topDown.filter((node) => holds(node, point));

export function highlight(id) {
  hovered = id;
  for (const [each, { path }] of paths) path.classList.toggle("hover", each === id);
  if (scene) drawMarks();
}

export function showWaiting(point) {
  waitingAt = point;
  if (scene) drawMarks();
}

function onStage(event) {
  const { left, top } = stage.getBoundingClientRect();
  return [event.clientX - left, event.clientY - top];
}

const toImage = ([x, y]) => [(x - view.x) / view.scale, (y - view.y) / view.scale];
const bounds = ([x0, y0], [x1, y1]) => [Math.min(x0, x1), Math.min(y0, y1), Math.max(x0, x1), Math.max(y0, y1)];

export function listen({ onClick, onBox, onHover }) {
  let drag = null;
  const endDrag = () => {
    [drag, rubber.hidden] = [null, true];
    stage.classList.toggle("panning", spaceHeld);
  };
  stage.onpointerdown = (event) => {
    if (!scene || !event.isPrimary) return;
    const pans = event.button !== 0 || spaceHeld || event.pointerType === "touch";
    drag = { start: onStage(event), last: onStage(event), pans, moved: false };
    stage.setPointerCapture(event.pointerId);
  };
  stage.onpointermove = (event) => {
    if (!drag) {
      const id = event.target.dataset.node ? Number(event.target.dataset.node) : null;
      return id === hovered || onHover(id);
    }
    const at = onStage(event);
    drag.moved ||= Math.hypot(at[0] - drag.start[0], at[1] - drag.start[1]) > DRAG;
    if (drag.moved && drag.pans) {
      Object.assign(view, { x: view.x + at[0] - drag.last[0], y: view.y + at[1] - drag.last[1], fitted: false });
      drag.last = at;
      stage.classList.add("panning");
      place();
    } else if (drag.moved) {
      const [x0, y0, x1, y1] = bounds(drag.start, at);
      Object.assign(rubber.style, { left: `${x0}px`, top: `${y0}px`, width: `${x1 - x0}px`, height: `${y1 - y0}px` });
      rubber.hidden = false;
    }
  };
  stage.onpointerup = (event) => {
    if (!drag) return;
    const { start, moved, pans } = drag, [x, y] = toImage(start).map(Math.floor);
    endDrag();
    if (moved && !pans) onBox(bounds(toImage(start), toImage(onStage(event))));
    const inside = x >= 0 && y >= 0 && x < scene.width && y < scene.height;
    if (!moved && event.button === 0 && !spaceHeld) onClick(inside ? [x, y] : null, event);
  };
  stage.onpointercancel = endDrag;
  stage.onpointerleave = () => onHover(null);
  stage.oncontextmenu = (event) => event.preventDefault();
  stage.onwheel = (event) => {
    event.preventDefault();
    const pixels = event.deltaY * (event.deltaMode ? 30 : 1); // a pinch comes as small steps with Ctrl
    zoom(Math.exp(-clamp(pixels * (event.ctrlKey ? 0.01 : 0.002), -0.4, 0.4)), onStage(event));
  };
  for (const type of ["keydown", "keyup", "blur"]) {
    addEventListener(type, (event) => {
      const down = type === "keydown" && !isTyping(event);
      if (event.key === " " || type === "blur") stage.classList.toggle("panning", (spaceHeld = down));
      if (event.key === "." || type === "blur") stage.classList.toggle("peek", down);
    });
  }
  new ResizeObserver(() => view.fitted && fit()).observe(stage);
}
