// The tree beside the picture.

import { byId, coloured, element } from "./dom.js";

const tree = byId("tree");
const rowOf = (id) => tree.querySelector(`[data-node="${id}"]`);
let on = null;

export function listen(handlers) {
  on = handlers;
  tree.onpointerleave = () => on.onHover(null);
}

function action(text, title, act) {
  const onclick = (event) => {
    event.stopPropagation();
    act();
  };
  return element("button", { title, onclick }, text);
}

function facts(node, scene) {
  if (!node.id) return `${scene.width} × ${scene.height}`;
  const share = (100 * node.area) / (scene.width * scene.height);
  const source = node.origin === "user" ? "yours" : node.score?.toFixed(2);
  return [share < 1 ? "<1%" : `${Math.round(share)}%`, source].filter(Boolean).join(" · ");
}

function branch(node, scene) {
  const children = scene.nodes.filter((each) => each.parent === node.id);
  const row = element(
    "div",
    { className: `row ${node.kind}`, role: "treeitem", tabIndex: -1 },
    element("span", { className: "swatch", title: node.kind }),
    element("span", { className: "name", title: node.label }, node.label),
    element("span", { className: "facts", title: "Share of the picture · score" }, facts(node, scene)),
    node.id &&
      element(
        "span",
        { className: "actions" },
        action("Rename", "F2", () => startRenaming(node)),
        action("Delete", "Delete", () => on.onDelete(node)),
      ),
  );
  row.dataset.node = node.id;
  row.onclick = () => on.onSelect(node.id);
  row.ondblclick = () => node.id && startRenaming(node);
  row.onpointerenter = () => on.onHover(node.id);
  const below = children.flatMap((child) => branch(child, scene));
  return [coloured(row, node), ...(below.length ? [element("div", { role: "group" }, ...below)] : [])];
}

export function show(scene) {
  tree.replaceChildren(...branch({ id: 0, kind: "scene", label: scene.name }, scene));
}

export function select(id) {
  for (const row of tree.querySelectorAll(".row")) {
    row.ariaSelected = row.dataset.node === String(id);
    row.tabIndex = row.dataset.node === String(id) ? 0 : -1;
  }
  rowOf(id).scrollIntoView({ block: "nearest" });
}

export function highlight(id) {
  tree.querySelector(".hover")?.classList.remove("hover");
  rowOf(id)?.classList.add("hover");
}

export function startRenaming(node) {
  const name = rowOf(node.id).querySelector(".name");
  if (!name) return;
  const input = element("input", { value: node.label, ariaLabel: "New label", maxLength: 200 });
  input.onkeydown = (event) => {
    if (event.key === "Escape") input.value = node.label;
    if (["Enter", "Escape"].includes(event.key) && !event.isComposing) input.blur();
    event.stopPropagation();
  };
  input.onblur = () => {
    input.onblur = null;
    queueMicrotask(() => input.replaceWith(name)); // a redraw may be taking the row away just now
    if (input.value.trim() && input.value !== node.label) on.onRename(node, input.value);
  };
  name.replaceWith(input);
  input.focus();
  input.select();
}
