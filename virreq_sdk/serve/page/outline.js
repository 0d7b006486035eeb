// From COCO's run lengths to an SVG path. The work follows the outline's length, not the image's area.

function runsOf(text) {
  const runs = [];
  for (let at = 0; at < text.length; ) {
    let value = 0, weight = 1, code;
    do {
      code = text.charCodeAt(at++) - 48;
      value += (code & 31) * weight;
      weight *= 32;
    } while (code & 32);
    if (code & 16) value -= weight;
    runs.push(runs.length > 2 ? value + runs.at(-2) : value);
  }
  return runs;
}

// Each place where a column enters or leaves the mask is an edge, one pixel wide.
function edgesOf({ size: [height], counts }) {
  const edges = [];
  let at = 0;
  runsOf(counts).forEach((run, index) => {
    const end = at + run;
    while (index % 2 && at < end) {
      const x = Math.floor(at / height), stop = Math.min(end, (x + 1) * height);
      edges.push({ x, y: at - x * height, next: [] }, { x, y: stop - x * height, next: [] });
      at = stop;
    }
    at = end;
  });
  return edges;
}

// Between two columns, the ends of their edges pair up from the top down.
function link(edges) {
  const lines = new Map();
  for (const edge of edges) {
    for (const side of [0, 1]) {
      if (!lines.has(edge.x + side)) lines.set(edge.x + side, []);
      lines.get(edge.x + side).push({ edge, side });
    }
  }
  for (const ends of lines.values()) {
    ends.sort((a, b) => a.edge.y - b.edge.y);
    ends.forEach(({ edge, side }, index) => (edge.next[side] = ends[index ^ 1]));
  }
}

// To be filled by the even-odd rule. Corners are cut, so that slopes do not look like stairs.
export function outline(mask) {
  const edges = edgesOf(mask), path = [];
  link(edges);
  for (const start of edges) {
    for (let edge = start, side = 1; !edge.done; ) {
      edge.done = true;
      const next = edge.next[side], x = edge.x + side, half = Math.sign(next.edge.y - edge.y) / 2;
      path.push(`${edge === start ? "M" : "L"}${edge.x + 0.5} ${edge.y}`);
      if (half) path.push(`L${x} ${edge.y + half}V${next.edge.y - half}`);
      [edge, side] = [next.edge, 1 - next.side];
      if (edge.done) path.push("Z");
    }
  }
  return path.join("");
}
