const byId = id => document.getElementById(id);
const panes = {};
const earlier = [];
// Only the last pair can lack one of its halves.
let pairs = data.pairs.map(row => ({ point: row.slice(0, 3), pixel: row.slice(3) }));
let saved = pairs;

const isWhole = pair => pair.point && pair.pixel;
const decimals = Math.max(0, 4 - Math.floor(Math.log10(data.size)));
const cells = ({ point, pixel }) => [
  ...(point?.map(value => value.toFixed(decimals)) ?? ["", "", ""]),
  ...(pixel?.map(value => value.toFixed(2)) ?? ["", ""]),
];

// From the eigenvalues of the scatter matrix: the first by power iteration, the others as what is left.
function areCollinear(rows) {
  const mean = rows[0].map((_, i) => rows.reduce((sum, row) => sum + row[i], 0) / rows.length);
  const offsets = rows.map(row => row.map((value, i) => value - mean[i]));
  let line = offsets.reduce((a, b) => dot(a, a) > dot(b, b) ? a : b), along = 0;
  for (let round = 0; round < 20; round++) {
    const shares = offsets.map(offset => dot(offset, line) / Math.hypot(...line));
    along = dot(shares, shares);
    line = line.map((_, i) => dot(shares, offsets.map(offset => offset[i])));
  }
  return dot(offsets.flat(), offsets.flat()) - along < data.thinnest ** 2 * along;
}

function obstacle() {
  const last = pairs.at(-1);
  if (last && !isWhole(last)) return `Now click point ${pairs.length} ${last.point ? "in the frame" : "on the model"}.`;
  const count = Math.min(...["point", "pixel"].map(half => new Set(pairs.map(pair => `${pair[half]}`)).size));
  if (count < data.fewest) return `A pose needs ${data.fewest} or more different pairs, and there are ${count}.`;
  if (pairs.length > data.most) return `The limit is ${data.most} pairs.`;
  for (const [half, where] of [["point", "on the model"], ["pixel", "in the frame"]]) {
    if (areCollinear(pairs.map(pair => pair[half]))) {
      return `The points ${where} are collinear, so the model could turn about their line. Add some to the side of it.`;
    }
  }
  return null;
}

function show() {
  for (const [half, pane] of Object.entries(panes)) {
    pane.marks = pairs.map(pair => pair[half]);
    pane.redraw();
  }
  byId("pairs").replaceChildren();
  for (const [index, pair] of pairs.entries()) {
    const row = byId("pairs").insertRow();
    for (const text of [index + 1, ...cells(pair)]) row.insertCell().textContent = text;
    row.insertCell().append(Object.assign(document.createElement("button"), {
      textContent: "Remove",
      ariaLabel: `Remove pair ${index + 1}`,
      onclick: () => change(pairs.filter(other => other !== pair)),
    }));
  }
  byId("save").disabled = obstacle() !== null;
  byId("undo").disabled = !earlier.length;
  byId("status").textContent = obstacle() ?? `${pairs.length} pairs.${pairs.length < 8 ? " Eight are safer." : ""}`;
}

function change(next) {
  earlier.push(pairs);
  pairs = next;
  show();
}

// A second click on the same side moves the point that waits for its partner.
const picker = (half, what) => value => {
  if (!value) byId("status").textContent = `That click missed the ${what}.`;
  else change([...pairs.filter(isWhole), { ...pairs.find(pair => !isWhole(pair)), [half]: value }]);
};

function save() {
  const lines = ["x,y,z,u,v,frame", ...pairs.map(pair => [...cells(pair), data.frame].join(",")), ""];
  const href = URL.createObjectURL(new Blob([lines.join("\n")], { type: "text/csv" }));
  Object.assign(document.createElement("a"), { href, download: "pairs.csv" }).click();
  saved = pairs;
  byId("status").textContent = `Saved ${pairs.length} pairs to your downloads. Give the file to slender overlay --pairs.`;
}

onload = () => {
  panes.point = new ModelPane(byId("model"), picker("point", "model"));
  panes.pixel = new FramePane(byId("frame"), byId("picture"), picker("pixel", "frame"));
  for (const [index, box] of document.querySelectorAll(".shown").entries()) {
    box.onchange = () => {
      panes.point.surfaces[index].isShown = box.checked;
      panes.point.redraw();
    };
  }
  byId("save").onclick = save;
  byId("undo").onclick = () => {
    pairs = earlier.pop();
    show();
  };
  onbeforeunload = event => { if (pairs !== saved) event.preventDefault(); };
  show();
};
