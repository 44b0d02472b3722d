// Lays out the boxes and arrows of a diagram with dagre, fits the result into its frame, and lets people zoom and drag.
//
// dagre places boxes and routes edges between their centres. An arrow here starts and ends at one line of a box, so
// only the middle of dagre's route is used. Arrows without a label between the same two boxes share one route.

(() => {
  const TITLE_HEIGHT = 34;
  const LINE_HEIGHT = 22;
  const PADDING = 12;
  const MIN_WIDTH = 110;
  const ZOOM_STEP = 1.4;
  const MAX_SCALE = 2;

  const svg = document.querySelector(".diagram");
  const canvas = svg.parentElement;

  function set(element, attributes) {
    for (const [name, value] of Object.entries(attributes)) element?.setAttribute(name, value);
  }

  // Gives a box the size that its texts need, and returns that with the height at which each line lies.
  function measure(element) {
    const lines = [...element.querySelectorAll("[data-line]")];
    const textWidth = (parent) =>
      [...parent.querySelectorAll("text")].reduce((sum, text) => sum + text.getComputedTextLength() + PADDING, PADDING);
    const width = Math.ceil(Math.max(MIN_WIDTH, ...[...element.querySelectorAll("a")].map(textWidth)));
    const height = TITLE_HEIGHT + (lines.length ? lines.length * LINE_HEIGHT + 6 : 0);
    const ports = new Map();
    set(element.querySelector("rect"), { width, height });
    set(element.querySelector("line"), { x2: width });
    lines.forEach((line, number) => {
      const top = TITLE_HEIGHT + 2 + number * LINE_HEIGHT;
      const [background, name, note] = line.children;
      set(background, { y: top, width: width - 2, height: LINE_HEIGHT });
      set(name, { y: top + 15 });
      set(note, { x: width - PADDING, y: top + 15 });
      ports.set(line.dataset.line, top + LINE_HEIGHT / 2);
    });
    return { element, width, height, ports };
  }

  // Returns the point at which an arrow meets a line of a box, on the side that faces `towards`.
  function port(box, line, towards) {
    const side = towards.x < box.x ? -1 : 1;
    return { x: box.x + (side * box.width) / 2, y: box.y - box.height / 2 + (box.ports.get(line) ?? TITLE_HEIGHT / 2) };
  }

  // Returns a smooth path that is level at each of its points.
  function curve(points) {
    const bends = points.slice(1).map((to, number) => {
      const from = points[number];
      const halfway = (from.x + to.x) / 2;
      return `C${halfway},${from.y} ${halfway},${to.y} ${to.x},${to.y}`;
    });
    return `M${points[0].x},${points[0].y} ${bends.join(" ")}`;
  }

  function drawArrow(graph, { element, label, route }) {
    const { sourceLine, targetLine } = element.dataset;
    const [source, target] = [graph.node(route.v), graph.node(route.w)];
    const path = element.querySelector("path");
    if (source === target) {
      const [start, end] = [sourceLine, targetLine].map((line) => port(source, line, source));
      set(path, { d: `M${start.x},${start.y} C${start.x + 36},${start.y} ${end.x + 36},${end.y} ${end.x},${end.y}` });
      set(label, { x: start.x + 34 + label?.getComputedTextLength() / 2, y: (start.y + end.y) / 2 + 4 });
      return;
    }
    const edge = graph.edge(route);
    const middle = edge.points.slice(1, -1);
    const ends = [port(source, sourceLine, middle[0]), port(target, targetLine, middle.at(-1))];
    if (label) {
      // The arrow runs level below its label.
      const reach = (Math.sign(target.x - source.x) * edge.width) / 2;
      const at = middle.findIndex((point) => Math.abs(point.x - edge.x) < 1);
      middle.splice(at, 1, { x: edge.x - reach, y: edge.y + 8 }, { x: edge.x + reach, y: edge.y + 8 });
      set(label, { x: edge.x, y: edge.y + 2 });
    }
    const isDirect = middle.length === 1;
    set(path, { d: curve([ends[0], ...(isDirect ? [] : middle), ends[1]]) });
  }

  function layOut() {
    const graph = new dagre.graphlib.Graph({ multigraph: true });
    graph.setGraph({ rankdir: "LR", nodesep: 22, edgesep: 12, ranksep: 64 });
    for (const element of svg.querySelectorAll(".box")) graph.setNode(element.dataset.name, measure(element));
    const arrows = [...svg.querySelectorAll(".arrow")].map((element, number) => {
      const label = element.querySelector(".label");
      const route = { v: element.dataset.source, w: element.dataset.target, name: label ? `${number}` : "shared" };
      const room = label ? { width: label.getComputedTextLength(), height: 18, labelpos: "c" } : {};
      if (route.v !== route.w) graph.setEdge(route, room);
      return { element, label, route };
    });
    // A loop lies to the right of its box. While dagre runs, the box is wider by that much on both sides.
    const margins = new Map();
    for (const { label, route } of arrows.filter(({ route }) => route.v === route.w)) {
      margins.set(route.v, Math.max(margins.get(route.v) ?? 0, label ? label.getComputedTextLength() + 12 : 0));
    }
    for (const [name, margin] of margins) graph.node(name).width += 2 * margin;
    dagre.layout(graph);
    for (const [name, margin] of margins) graph.node(name).width -= 2 * margin;

    for (const box of graph.nodes().map((name) => graph.node(name))) {
      set(box.element, { transform: `translate(${box.x - box.width / 2},${box.y - box.height / 2})` });
    }
    for (const arrow of arrows) drawArrow(graph, arrow);
    const { x, y, width, height } = svg.getBBox();
    set(svg, { viewBox: `${x - PADDING} ${y - PADDING} ${width + 2 * PADDING} ${height + 2 * PADDING}` });
  }

  let scale = 1;
  let isFitted = true;

  function fittingScale() {
    const { width, height } = svg.viewBox.baseVal;
    return Math.min(1, canvas.offsetWidth / width, parseFloat(getComputedStyle(canvas).maxHeight) / height);
  }

  // Keeps what is under the point `around` where it is. That is the frame's middle unless it is given.
  function zoomTo(wanted, around) {
    const frame = canvas.getBoundingClientRect();
    const { x, y } = around ?? { x: frame.x + frame.width / 2, y: frame.y + frame.height / 2 };
    const before = svg.getBoundingClientRect();
    const least = fittingScale();
    scale = Math.min(MAX_SCALE, Math.max(least, wanted));
    isFitted = scale === least;
    const { width, height } = svg.viewBox.baseVal;
    set(svg, { width: Math.floor(width * scale), height: Math.floor(height * scale) });
    const after = svg.getBoundingClientRect();
    canvas.scrollBy(
      after.x + ((x - before.x) / before.width) * after.width - x,
      after.y + ((y - before.y) / before.height) * after.height - y,
    );
  }

  if (!svg.querySelector(".box")) return;
  layOut();
  zoomTo(0);
  addEventListener("resize", () => isFitted && zoomTo(0));
  for (const button of document.querySelectorAll("[data-zoom]")) {
    const factor = { in: ZOOM_STEP, out: 1 / ZOOM_STEP, fit: 0 }[button.dataset.zoom];
    button.addEventListener("click", () => zoomTo(scale * factor));
  }
  // Browsers report a pinch on a touchpad as the wheel with Ctrl.
  canvas.addEventListener("wheel", (event) => {
    if (!event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    zoomTo(scale * ZOOM_STEP ** (-event.deltaY / 100), { x: event.clientX, y: event.clientY });
  });
  canvas.addEventListener("mousemove", (event) => event.buttons && canvas.scrollBy(-event.movementX, -event.movementY));
})();
