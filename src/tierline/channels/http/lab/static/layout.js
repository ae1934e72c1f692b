// Places a graph in rows, so that every arrow points down but those that close a cycle. Those go round the side.

export const WIDTH = 148;
export const HEIGHT = 38;
const ACROSS = 20;
const DOWN = 44;
const LANE = 40;

/** `arrows` have a `from` and a `to`. Returns the corner of each node, the curve of each arrow, and the size of all. */
export function layout(names, arrows) {
  const rank = ranks(names, arrows);
  const rows = [];
  for (const name of names) (rows[rank.get(name)] ??= []).push(name);
  const round = arrows.filter(({ from, to }) => rank.get(to) !== rank.get(from) + 1);
  const [left, right] = [true, false].map((back) =>
    round.filter(({ from, to }) => rank.get(to) <= rank.get(from) === back),
  );
  const inner = Math.max(...rows.filter(Boolean).map((row) => row.length)) * (WIDTH + ACROSS) - ACROSS;
  const margin = (Math.max(left.length, right.length) + 0.5) * LANE;
  const corners = new Map();
  rows.forEach((row, depth) => {
    const start = margin + (inner - row.length * (WIDTH + ACROSS) + ACROSS) / 2;
    row.forEach((name, index) =>
      corners.set(name, { x: start + index * (WIDTH + ACROSS), y: DOWN / 2 + depth * (HEIGHT + DOWN) }),
    );
  });
  const lane = (arrow) =>
    left.includes(arrow)
      ? margin - (left.indexOf(arrow) + 1) * LANE
      : margin + inner + (right.indexOf(arrow) + 1) * LANE;
  const curves = arrows.map((arrow) => {
    const from = corners.get(arrow.from);
    const to = corners.get(arrow.to);
    return round.includes(arrow) ? around(from, to, lane(arrow), left.includes(arrow) ? -1 : 1) : down(from, to);
  });
  return { corners, curves, width: inner + 2 * margin, height: rows.length * (HEIGHT + DOWN) };
}

/** The longest way to each node, leaving out the arrows that lead back. */
function ranks(names, arrows) {
  const seen = new Set();
  const finished = [];
  const targets = (name) => arrows.filter(({ from }) => from === name).map(({ to }) => to);
  const visit = (name) => {
    if (seen.has(name)) return;
    seen.add(name);
    targets(name).forEach(visit);
    finished.unshift(name);
  };
  names.forEach(visit);
  const rank = new Map(names.map((name) => [name, 0]));
  finished.forEach((name, index) => {
    for (const to of targets(name))
      if (finished.indexOf(to) > index) rank.set(to, Math.max(rank.get(to), rank.get(name) + 1));
  });
  const last = names.at(-1);
  return rank.set(last, 1 + Math.max(...names.filter((name) => name !== last).map((name) => rank.get(name))));
}

function down(from, to) {
  const lean = Math.sign(to.x - from.x) * 16;
  const x1 = from.x + WIDTH / 2 + lean;
  const y1 = from.y + HEIGHT;
  const x2 = to.x + WIDTH / 2 - lean;
  const y2 = to.y - 2;
  return { d: `M${x1} ${y1}C${x1} ${y1 + 24} ${x2} ${y2 - 26} ${x2} ${y2}`, x: (x1 + x2) / 2, y: (y1 + y2) / 2 };
}

/** It runs in the gaps between the rows, so it passes under no node. */
function around(from, to, lane, side) {
  const [x1, x2] = [from, to].map(({ x }) => x + WIDTH / 2 + side * 30);
  const y1 = from.y + HEIGHT + 12;
  const y2 = to.y - 18;
  const r = 8 * Math.sign(y2 - y1);
  const out = 8 * side;
  const leave = `M${x1} ${y1 - 12}V${y1 - 8}Q${x1} ${y1} ${x1 + out} ${y1}H${lane - out}Q${lane} ${y1} ${lane} ${y1 + r}`;
  const arrive = `V${y2 - r}Q${lane} ${y2} ${lane - out} ${y2}H${x2 + out}Q${x2} ${y2} ${x2} ${y2 + 8}V${to.y - 2}`;
  return { d: leave + arrive, x: lane, y: (y1 + y2) / 2 };
}
