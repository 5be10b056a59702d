(() => {
  const element = (id) => document.getElementById(id);
  const { steps, final, lost, band, rescue, frames, rescuedFrames, mostMargin } = JSON.parse(element("data").textContent);
  const chart = element("timeline");
  const slider = element("slider");
  const points = steps.filter((row) => row.outlook !== null);
  const margins = steps.filter((row) => row.margin !== null);
  const end = Math.max(steps.length, frames.length) - 1;
  const last = Math.max(end, (rescue ?? 0) + rescuedFrames.length - 1); // A rescue may outlast the chart.
  const told = lost?.[0] ?? rescue; // the step of the account
  const number = (value) => String(Number(value.toPrecision(Math.abs(value) < 1000 ? 3 : 4)));
  const [LEFT, RIGHT, TOP] = [52, 14, 20];
  const [SNAP_PIXELS, THUMB_PIXELS] = [12, 16];
  const SECONDS_TO_PLAY = 10;
  let width, cursor, player;
  let shown = told ?? 0;
  const x = (step) => LEFT + ((width - LEFT - RIGHT) * (step + 0.5)) / steps.length;
  const place = (step) => x(Math.min(step, steps.length - 0.5));

  function add(tag, attributes, text = "") {
    const shape = chart.appendChild(document.createElementNS(chart.namespaceURI, tag));
    for (const [name, value] of Object.entries(attributes)) shape.setAttribute(name, value);
    shape.textContent = text;
    return shape;
  }

  const line = (x1, y1, x2, y2, colour, more) => add("line", { x1, y1, x2, y2, stroke: `var(--${colour})`, ...more });
  const label = (x, y, text, anchor) => add("text", { x, y, "text-anchor": anchor }, text);

  function ticks(low, high, count) {
    const power = 10 ** Math.floor(Math.log10((high - low) / count));
    const gap = power * [1, 2, 5, 10].find((factor) => factor * power >= (high - low) / count);
    const first = Math.ceil(low / gap);
    return Array.from({ length: Math.floor(high / gap) - first + 1 }, (_, index) => (first + index) * gap);
  }

  function drawOutlook(bottom) {
    const values = points.flatMap((row) => [row.outlook, row.outlook_low, row.outlook_high, row.policy_outlook]);
    const known = [final, ...values.filter((value) => value !== null)];
    const low = known.reduce((a, b) => Math.min(a, b));
    const high = Math.max(known.reduce((a, b) => Math.max(a, b)), low + 1e-6 * (Math.abs(low) || 1e6));
    const y = (value) => bottom - 6 - ((bottom - TOP - 12) * (value - low)) / (high - low);
    const path = (rows, name) => rows.map((row) => `${x(row.step)},${y(row[name] ?? row.outlook)}`).join(" ");
    for (const value of ticks(low, high, 4)) {
      line(LEFT, y(value), width - RIGHT, y(value), "line");
      label(LEFT - 6, y(value) + 4, number(value), "end");
    }
    const band = `${path(points, "outlook_high")} ${path([...points].reverse(), "outlook_low")}`;
    add("polygon", { points: band, fill: "var(--gain)", opacity: 0.18 });
    line(LEFT, y(final), width - RIGHT, y(final), "soft", { "stroke-dasharray": "6 4" });
    const curve = { fill: "none", stroke: "var(--gain)" };
    add("polyline", { points: path(points, "policy_outlook"), ...curve, "stroke-dasharray": "2 3" });
    add("polyline", { points: path(points, "outlook"), ...curve, "stroke-width": 2 });
    for (const row of points) add("circle", { cx: x(row.step), cy: y(row.outlook), r: 3, fill: "var(--gain)", "data-step": row.step });
  }

  function drawMargins(top, bottom) {
    const size = Math.max(2, Math.min(14, 0.7 * (x(1) - x(0))));
    line(LEFT, bottom, width - RIGHT, bottom, "soft");
    label(LEFT - 6, bottom - 8, "Room", "end");
    for (const row of margins) {
      const height = 2 + ((bottom - top - 2) * row.margin) / mostMargin;
      const fill = row.margin > 1 ? "var(--soft)" : "var(--loss)";
      add("rect", { x: x(row.step) - size / 2, y: bottom - height, width: size, height, fill });
    }
  }

  function draw() {
    width = chart.parentNode.clientWidth;
    const height = width < 600 ? 170 : 260;
    const axis = height - 22;
    // With a view box the drawing shrinks to the paper, whose width no script is told.
    chart.setAttribute("viewBox", `0 0 ${width} ${height}`);
    chart.replaceChildren();
    label(LEFT - 6, 12, "Return", "end");
    if (lost) {
      const [from, to] = [x(lost[0] - 0.5), x(lost[1] + 0.5)];
      add("rect", { id: "lost", x: from, y: TOP - 4, width: Math.max(to - from, 3), height: axis - TOP + 4, fill: "var(--loss)", opacity: 0.25 });
      label(lost[0] > steps.length / 2 ? to : from + 4, 12, band, lost[0] > steps.length / 2 ? "end" : "start");
    }
    drawOutlook(margins.length ? axis - 40 : axis);
    if (margins.length) drawMargins(axis - 30, axis);
    for (const step of ticks(0, Math.max(steps.length - 1, 1), width / 80).filter(Number.isInteger)) {
      label(x(step), axis + 16, step, "middle");
    }
    label(LEFT - 14, axis + 16, "Step", "end");
    cursor = line(0, TOP, 0, axis, "ink", { opacity: 0.5 });
    slider.style.marginLeft = `${x(0) - THUMB_PIXELS / 2}px`;
    slider.style.width = `${place(end) - x(0) + THUMB_PIXELS}px`;
    show(shown);
  }

  function texts(step) {
    const cells = Object.keys(steps[0].texts).map((id) => [id, steps[step] ? steps[step].texts[id] || "not measured" : ""]);
    return { step: steps[step] ? `${step} of 0 to ${steps.length - 1}` : `${step}: the episode has ended`, ...Object.fromEntries(cells) };
  }

  const frameAt = (film, index) => film.slice(0, index + 1).findLast(Boolean);

  function show(wanted) {
    const step = (shown = Math.max(0, Math.min(wanted, last)));
    slider.value = step;
    for (const [id, text] of Object.entries(texts(step))) element(id).textContent = text;
    if (frames.length) element("frame").src = frameAt(frames, step);
    if (rescuedFrames.length) {
      element("rescued-frame").src = step < rescue ? frameAt(frames, step) : frameAt(rescuedFrames, step - rescue);
    }
    cursor.setAttribute("transform", `translate(${place(step)})`);
  }

  function stop() {
    player = clearInterval(player);
    element("play").textContent = "Play";
  }

  function go(step) {
    stop();
    show(step);
  }

  function play() {
    if (shown === last) show(0);
    if (frames.length) element("frame").scrollIntoView({ block: "nearest" });
    element("play").textContent = "Pause";
    const advance = () => (shown < last ? show(shown + 1) : stop());
    player = setInterval(advance, Math.min(400, Math.max(16, (1000 * SECONDS_TO_PLAY) / last)));
  }

  function stepAt(event) {
    const box = chart.getBoundingClientRect();
    const clicked = ((event.clientX - box.left) * width) / box.width;
    const distance = (row) => Math.abs(x(row.step) - clicked);
    const nearest = (rows) => rows.reduce((best, row) => (distance(row) < distance(best) ? row : best), rows[0]);
    const isOnMargins = margins.length && event.clientY > box.bottom - (55 * box.width) / width;
    const mark = nearest(isOnMargins ? margins : points);
    return Number(event.target.dataset.step ?? (mark && distance(mark) < SNAP_PIXELS ? mark : nearest(steps)).step);
  }

  slider.max = end;
  element("original").hidden = !frames.length;
  element("rescued").hidden = !rescuedFrames.length;
  Object.assign(element("to-lost"), { hidden: told === null, textContent: `To step ${told}` });
  // Its end shows how both films end.
  slider.addEventListener("input", () => go(slider.valueAsNumber === end ? last : slider.valueAsNumber));
  element("back").addEventListener("click", () => go(shown - 1));
  element("forward").addEventListener("click", () => go(shown + 1));
  element("play").addEventListener("click", () => (player ? stop() : play()));
  element("to-lost").addEventListener("click", () => go(told));
  chart.addEventListener("click", (event) => go(stepAt(event)));
  addEventListener("keydown", (event) => {
    const move = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (!move || event.target === slider || event.altKey || event.metaKey || event.ctrlKey) return;
    event.preventDefault();
    go(shown + move);
  });
  addEventListener("pageshow", () => show(shown));
  addEventListener("resize", draw);
  draw();
})();
