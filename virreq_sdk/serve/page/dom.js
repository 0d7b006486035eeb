// Elements are only ever made here, from properties and text, so a label cannot turn into markup.

export const byId = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter(Boolean));
  return made;
}

export function coloured(target, node) {
  if (node.colour) target.style.setProperty("--colour", node.colour);
  return target;
}

export const isTyping = (event) => event.target instanceof HTMLInputElement;
