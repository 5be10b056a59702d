// The table of all states. Only one page of rows is ever in the document.
(() => {
  const PAGE = 25;
  const [RANK, KEY, ACTION, VERDICT, Q, WORDS, EVIDENCE, PICTURE, DOING, MEND, EXACT, SHOWN] = [0, 1, 2, 3, 7, 10, 11, 12, 13, 14, 15, 16];
  const EFFECT = 4;
  const TONES = { "clear gain": "gain", "clear loss": "loss", "confirmed fault": "loss" };
  const element = (id) => document.getElementById(id);
  const { rows, cells } = JSON.parse(element("rows").textContent);
  const headers = [...element("all").tHead.rows[0].cells];
  // Commas, colons and full stops between words do not count.
  const plain = (text) => text.toLowerCase().replace(/[,:.](?=\s|$)/g, " ").replace(/\s+/g, " ").trim();
  const searched = new Map(rows.map((row) => [row, {
    key: plain(row[KEY]),
    words: plain(row[WORDS]),
    all: plain([row[KEY], row[WORDS], row[DOING], row[ACTION], row[VERDICT], row[MEND], row[EXACT]].join(" ")),
  }]));
  const collator = new Intl.Collator("en", { numeric: true });
  let matching = rows;
  let isSorted = false;
  let start = 0;

  function text(value, column) {
    if (value === null) return "–";
    if (typeof value === "string") return value;
    if (column === Q && value < 0.001) return "under 0.001";
    if (Math.abs(value) >= 100) return value.toFixed(0);
    return value.toLocaleString("en", { maximumSignificantDigits: 3 });
  }

  function sketch([layout, x, y, direction]) {
    const lines = layout.split("/");
    const svg = element("blank-sketch").content.firstChild.cloneNode();
    const add = (tag, attributes, sign = "") => {
      const shape = svg.appendChild(document.createElementNS(svg.namespaceURI, tag));
      for (const [name, value] of Object.entries(attributes)) shape.setAttribute(name, value);
      shape.textContent = sign;
    };
    svg.setAttribute("viewBox", `0 0 ${10 * lines[0].length} ${10 * lines.length}`);
    lines.forEach((line, row) => [...line].forEach((symbol, column) => {
      const [fill, sign, ink] = cells[symbol] ?? cells.O;
      add("rect", { x: 10 * column, y: 10 * row, width: 10, height: 10, fill, stroke: "#c3c9d0", "stroke-width": 0.3 });
      if (sign) add("text", { x: 10 * column + 5, y: 10 * row + 7.5, "font-size": 7, "text-anchor": "middle", fill: ink }, sign);
    }));
    const place = { fill: "#0072b2", transform: `translate(${10 * x + 5} ${10 * y + 5}) rotate(${90 * direction})` };
    if (direction < 0) add("circle", { r: 3.2, ...place });
    else add("path", { d: "M3.5 0L-3 3.2V-3.2z", ...place });
    return svg;
  }

  function open(row) {
    const picture = row[PICTURE];
    const range = row[EFFECT + 1] === null ? "" : ` The effect is ${row[SHOWN][0]}, likely ${row[SHOWN][1]} to ${row[SHOWN][2]}.`;
    element("state-title").textContent = `${row[RANK] ? `#${row[RANK]} ` : ""}${row[WORDS] || row[KEY]}`;
    element("state-action").textContent = row[ACTION] && `The policy's action: ${row[ACTION]}.`;
    element("state-evidence").textContent = `${row[EVIDENCE]} Verdict: ${row[VERDICT]}.${range}`;
    element("state-exact").textContent = row[EXACT];
    element("state-mend").textContent = row[MEND];
    element("state-key").textContent = row[KEY];
    const image = () => Object.assign(new Image(), { src: picture, alt: "A picture of this situation" });
    element("state-picture").replaceChildren(...(picture ? [Array.isArray(picture) ? sketch(picture) : image()] : []));
    element("state").showModal();
  }

  function draw() {
    const body = element("all").tBodies[0];
    const page = matching.slice(start, start + PAGE);
    body.replaceChildren();
    for (const row of page) {
      const line = Object.assign(body.insertRow(), { tabIndex: 0, className: TONES[row[VERDICT]] ?? "unsure" });
      headers.forEach((header, column) => {
        Object.assign(line.insertCell(), { textContent: row[SHOWN]?.[column - EFFECT] ?? text(row[column], column), className: header.className });
      });
      if (row[WORDS]) {
        const key = row[EXACT] || (row[WORDS].startsWith("When ") ? "" : row[KEY]);
        line.cells[KEY].replaceChildren(`${row[WORDS]} `, Object.assign(document.createElement("code"), { textContent: key }));
      }
      if (row[MEND]) {
        line.cells[KEY].append(Object.assign(document.createElement("small"), { textContent: row[MEND] }));
      }
      line.addEventListener("click", () => String(getSelection()) || open(row));
      line.addEventListener("keydown", (event) => event.key === "Enter" && (event.preventDefault(), open(row)));
    }
    const total = matching.length.toLocaleString("en");
    element("count").textContent = page.length ? `${start + 1}–${start + page.length} of ${total}` : "No match";
    element("previous").disabled = start === 0;
    element("next").disabled = start + PAGE >= matching.length;
  }

  // A number that stands alone matches only itself, so that 1 does not find 12.
  function pattern(part) {
    const escaped = part.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&");
    const before = /^\d+( |$)/.test(part) ? "(?<![\\w.])" : "";
    const after = /(^| )\d+$/.test(part) ? "(?!\\w|\\.\\d)" : "";
    return new RegExp(before + escaped + after);
  }

  // The rows that match, the best first.
  function find(candidates, wanted) {
    // A sentence names a state as "Situation #2", or by words with "(#2)" after them.
    const numbered = wanted.replace(/^situation (?=#)|^.*\((?=#\d+\)$)|(?<=#\d+)\)$/g, "");
    const [, hash, rank, rest = ""] = numbered.match(/^(#?) ?(\d+)(?: (?:state )?(.*))?$/) ?? [];
    const phrase = pattern(wanted);
    const parts = wanted.split(" ").map(pattern);
    const [exact, ranked, phrased, scattered] = [[], [], [], []];
    for (const row of candidates) {
      const { key, words, all } = searched.get(row);
      // What is copied from a card or a row starts with its rank, and may go on past the name.
      const isNamed = !rest || rest.startsWith(key) || (words && (rest.startsWith(words) || (hash && words.startsWith(rest))));
      if (wanted === key || wanted === `state ${key}` || wanted === words) exact.push(row);
      else if (Number(rank) === row[RANK] && isNamed) ranked.push(row);
      else if (key.startsWith(wanted) || phrase.test(all)) phrased.push(row);
      else if (parts.every((part) => part.test(all))) scattered.push(row);
    }
    const found = [...exact, ...ranked, ...phrased];
    if (found.length || scattered.length) return found.length ? found : scattered;
    // A copied title may go on into its evidence, or be the evidence alone.
    const isQuoted = (row, { key, words }) => wanted.replace(/^state /, "").startsWith(`${words || key} `) || plain(row[EVIDENCE]).includes(wanted);
    return candidates.filter((row) => isQuoted(row, searched.get(row)));
  }

  function search() {
    const wanted = plain(element("search").value);
    const candidates = element("clear").checked ? rows.filter((row) => row[VERDICT] in TONES) : rows;
    matching = wanted ? find(candidates, wanted) : candidates;
    if (isSorted) {
      const found = new Set(matching);
      matching = candidates.filter((row) => found.has(row));
    }
    start = 0;
    draw();
  }

  function order(a, b) {
    const gap = a === "" || b === "" ? NaN : a - b;
    if (!Number.isNaN(gap)) return gap;
    return Number.isNaN(+a) - Number.isNaN(+b) || collator.compare(a, b);
  }

  function sortBy(column) {
    const sign = headers[column].getAttribute("aria-sort") === "ascending" ? -1 : 1;
    for (const header of headers) header.removeAttribute("aria-sort");
    headers[column].setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
    rows.sort((left, right) => {
      const [a, b] = [left, right].map((row) => (column === KEY && row[WORDS]) || row[column]);
      return a === null || b === null ? (a === null) - (b === null) : sign * order(a, b);
    });
    isSorted = true;
    search();
  }

  headers.forEach((header, column) => header.addEventListener("click", () => sortBy(column)));
  // What was typed last puts its best match first. What was sorted last keeps its order.
  element("search").addEventListener("input", () => { isSorted = false; search(); });
  element("clear").addEventListener("change", search);
  element("state").addEventListener("click", (event) => event.target === element("state") && element("state").close());
  element("previous").addEventListener("click", () => { start -= PAGE; draw(); });
  element("next").addEventListener("click", () => { start += PAGE; draw(); });
  // After Back, the browser fills the controls in again, and sends no input event.
  addEventListener("pageshow", () => setTimeout(search));
  search();
})();
