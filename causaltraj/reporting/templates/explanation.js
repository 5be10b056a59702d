(() => {
  const element = (id) => document.getElementById(id);
  const { steps, lost, frames, mostMargin } = JSON.parse(element("data").textContent);
  const [chart, slider] = [element("timeline"), element("slider")];
  const measured = steps.filter((row) => row.effect !== null);
  const number = (value) => String(Number(value.toPrecision(3)));
  const [LEFT, RIGHT, TOP, BOTTOM] = [52, 14, 22, 215];
  const span = () => chart.clientWidth - LEFT - RIGHT;
  const x = (step) => LEFT + (span() * (step + 0.5)) / steps.length;
  let cursor;

  function add(tag, attributes, text = "") {
    const shape = chart.appendChild(document.createElementNS(chart.namespaceURI, tag));
    for (const [name, value] of Object.entries(attributes)) shape.setAttribute(name, value);
    shape.textContent = text;
    return shape;
  }

  const line = (x1, y1, x2, y2, colour, more) => add("line", { x1, y1, x2, y2, stroke: `var(--${colour})`, ...more });

  function ticks(low, high, count) {
    const power = 10 ** Math.floor(Math.log10((high - low) / count));
    const gap = power * [1, 2, 5, 10].find((factor) => factor * power >= (high - low) / count);
    const first = Math.ceil(low / gap);
    return Array.from({ length: Math.floor(high / gap) - first + 1 }, (_, index) => (first + index) * gap);
  }

  function draw() {
    chart.replaceChildren();
    const low = measured.reduce((least, row) => Math.min(least, row.ci_low), 0);
    const high = measured.reduce((most, row) => Math.max(most, row.ci_high, row.best_gain), 0) || (low ? 0 : 1);
    const y = (value) => BOTTOM - 8 - ((BOTTOM - TOP - 16) * (value - low)) / (high - low);
    for (const value of ticks(low, high, 5)) {
      line(LEFT, y(value), LEFT + span(), y(value), value ? "line" : "soft");
      add("text", { x: LEFT - 6, y: y(value) + 4, "text-anchor": "end" }, number(value));
    }
    for (const step of ticks(0, Math.max(steps.length - 1, 1), span() / 70).filter(Number.isInteger)) {
      add("text", { x: x(step), y: BOTTOM + 18, "text-anchor": "middle" }, step);
    }
    add("text", { x: LEFT + span() / 2, y: BOTTOM + 33, "text-anchor": "middle" }, "Step");
    if (lost !== null) {
      line(x(lost), TOP - 4, x(lost), BOTTOM, "loss", { "stroke-dasharray": "4 3" });
      add("text", { x: x(lost), y: 13, "text-anchor": lost > steps.length / 2 ? "end" : "start" }, "lost after this step");
    }
    const r = Math.max(2, Math.min(4, span() / steps.length / 2));
    for (const row of steps) {
      const [at, colour] = [x(row.step), row.effect < 0 ? "loss" : "gain"];
      if (row.effect === null) {
        line(at, BOTTOM, at, BOTTOM + 4, "soft");
        continue;
      }
      line(at, y(row.ci_low), at, y(row.ci_high), colour, { opacity: 0.6 });
      add("circle", { cx: at, cy: y(row.effect), r, fill: `var(--${colour})` });
      if (row.best_gain > 0) {
        const d = `M${at - r - 1} ${y(row.best_gain)}l${r + 1} ${r + 1} ${r + 1} ${-r - 1} ${-r - 1} ${-r - 1}z`;
        add("path", { d, fill: "none", stroke: "var(--alert)", "stroke-width": 1.5 });
      }
    }
    cursor = line(0, TOP, 0, BOTTOM, "ink", { opacity: 0.5 });
    show(slider.valueAsNumber);
  }

  function show(wanted) {
    slider.value = wanted;
    const row = steps[slider.valueAsNumber];
    const unknown = "not measured";
    const interval = row.ci_low === row.ci_high ? "exact" : `${number(row.ci_low)} to ${number(row.ci_high)}`;
    const texts = {
      step: `${row.step} of 0 to ${steps.length - 1}`,
      action: row.action,
      better: row.effect === null ? unknown : row.best_gain > 0 ? `${row.best_action}, which gains ${number(row.best_gain)}` : "none found",
      effect: row.effect === null ? unknown : `${number(row.effect)} (${interval})`,
      margin: row.margin === null ? unknown : `${row.margin}${row.margin < mostMargin ? "" : " or more"} default actions in a row`,
      reward: number(row.reward),
      observation: row.observation,
    };
    for (const [id, text] of Object.entries(texts)) element(id).textContent = text;
    element("frame").hidden = !frames[row.step];
    if (frames[row.step]) element("frame").src = frames[row.step];
    cursor.setAttribute("transform", `translate(${x(row.step)})`);
  }

  slider.max = steps.length - 1;
  slider.value = lost ?? 0;
  slider.addEventListener("input", () => show(slider.valueAsNumber));
  element("back").addEventListener("click", () => show(slider.valueAsNumber - 1));
  element("forward").addEventListener("click", () => show(slider.valueAsNumber + 1));
  chart.addEventListener("click", (event) => {
    show(Math.floor(((event.clientX - chart.getBoundingClientRect().left - LEFT) / span()) * steps.length));
  });
  addEventListener("resize", draw);
  draw();
})();
