// The importance explorer. Names come from users' files, so they only ever become text nodes.
(() => {
  "use strict";
  const root = document.currentScript.parentElement;
  const data = JSON.parse(root.querySelector("script[type='application/json']").textContent);
  const controls = root.querySelector(".controls");
  const panel = root.querySelector(".panel");
  const CONSENSUS = -1, MOST_ROWS = 40, MOST_PAIRED = 10;
  const state = { view: null, at: [], along: -1, estimator: CONSENSUS };
  const range = (count) => Array.from({ length: count }, (_, i) => i);

  function filled(node, attributes, children) {
    for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
    node.append(...children);
    return node;
  }
  const html = (tag, attributes, ...children) => filled(document.createElement(tag), attributes, children);
  const svg = (tag, attributes, ...children) =>
    filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

  // Each array is rows (such as estimator and input) by cells.
  function value(measure, row, at = state.at) {
    const array = state.view.arrays[measure];
    array.buffer ??= new DataView(Uint8Array.from(atob(array.bytes), (letter) => letter.charCodeAt(0)).buffer);
    const index = state.view.dims.reduce((sum, dim, i) => sum * dim.labels.length + at[i], row);
    if (array.top === undefined) return array.buffer.getFloat32(4 * index, true);
    const code = array.buffer.getUint8(index);
    return code === 255 ? NaN : array.top * (code / 254) ** 2;
  }
  const has = (measure) => measure in state.view.arrays;
  const share = (estimator, input, at) =>
    estimator === CONSENSUS
      ? value("consensus", input, at)
      : value("importance", estimator * data.inputs.length + input, at);
  const varies = (at) => data.estimators.some((_, estimator) => !Number.isNaN(value("r2", estimator, at)));
  const colour = (input) => state.view.colours[input];
  const percent = (x) => (Number.isNaN(x) ? "–" : `${(100 * x).toFixed(0)}\u00a0%`);
  const number = (x) => (Number.isNaN(x) ? "–" : x !== 0 && Math.abs(x) < 1e-3 ? x.toExponential(1) : x.toPrecision(3));

  function menu(label, options, chosen, choose) {
    const select = html("select", { "aria-label": label });
    options.forEach((text, i) => select.append(new Option(text, i, false, i === chosen)));
    select.addEventListener("change", () => {
      choose(select.selectedIndex);
      draw();
    });
    return html("label", {}, label, select);
  }

  function open(view) {
    // Keep the place, level and time if the next variable has them too.
    const before = new Map(state.view?.dims.map((dim, i) => [dim.name, dim.labels[state.at[i]]]));
    const kept = view.dims.map((dim) => dim.labels.indexOf(before.get(dim.name)));
    Object.assign(state, { view, along: view.along, at: kept.map((at, i) => (at < 0 ? view.dims[i].start : at)) });
    const names = view.dims.map((dim) => dim.name);
    controls.querySelector(".own").replaceChildren(
      ...view.dims.map((dim, i) => menu(dim.name, dim.labels, state.at[i], (at) => (state.at[i] = at))),
      ...(names.length > 1 ? [menu("plot along", names, state.along, (i) => (state.along = i))] : []),
    );
  }

  function table(name, headings, rows) {
    const row = (tag, cells) => html("tr", {}, ...cells.map((cell) => (cell.tagName === "TD" ? cell : html(tag, {}, cell))));
    const body = html("table", { class: name }, row("th", headings), ...rows.map((cells) => row("td", cells)));
    return html("div", { class: "table" }, body);
  }

  function ranking(inputs) {
    const chosen = state.estimator, count = data.inputs.length;
    const columns = [
      ["Spread of methods", chosen === CONSENSUS && data.estimators.length > 1, "disagreement", 0],
      ["By permutation", chosen !== CONSENSUS, "permutation", chosen * count],
      ["Sobol, first order", true, "first", 0],
      ["Sobol, total", true, "total", 0],
    ].filter(([, wanted, measure]) => wanted && has(measure));
    const bar = (input) =>
      html("td", { class: "bar" }, html("div", { style: `width:${100 * (share(chosen, input) || 0)}%;background:${colour(input)}` }));
    return table(
      "ranking",
      ["Input", "Share", "", ...columns.map(([heading]) => heading)],
      inputs.map((input) => [
        data.inputs[input],
        percent(share(chosen, input)),
        bar(input),
        ...columns.map(([, , measure, first]) => percent(value(measure, first + input))),
      ]),
    );
  }

  function estimators(inputs) {
    const scores = data.scores.filter(([measure]) => has(measure));
    return table(
      "estimators",
      ["Estimator", ...scores.map(([, heading]) => heading), ...inputs.map((input) => data.inputs[input])],
      data.estimators.map((name, estimator) => [
        name,
        ...scores.map(([measure]) => number(value(measure, estimator))),
        ...inputs.map((input) => percent(share(estimator, input))),
      ]),
    );
  }

  function pairs(inputs) {
    const cell = (one, other) => {
      const index = value("second", one * data.inputs.length + other);
      const shade = `background:rgba(42,111,151,${Math.min(0.6, 3 * (index || 0))})`;
      return html("td", { style: shade }, Number.isNaN(index) ? "" : index.toFixed(3));
    };
    const rows = inputs.map((one) => [data.inputs[one], ...inputs.map((other) => cell(one, other))]);
    return table("pairs", ["Second-order index", ...inputs.map((input) => data.inputs[input])], rows);
  }

  function chart() {
    const along = state.along, { labels, name } = state.view.dims[along];
    const width = 960, height = 270, left = 45, right = 790, top = 10, bottom = 230;
    const x = (i) => left + ((right - left) * i) / (labels.length - 1);
    const y = (fraction) => bottom - (bottom - top) * fraction;
    const text = (words, x, y, anchor, fill = "#53606b") => svg("text", { x, y, "text-anchor": anchor, fill }, words);
    const places = labels.map((_, i) => state.at.map((at, dim) => (dim === along ? i : at)));
    const picture = svg("svg", { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": `Shares along ${name}` });
    for (const level of [0, 0.25, 0.5, 0.75, 1]) {
      picture.append(svg("path", { d: `M${left} ${y(level)}H${right}`, stroke: "#e4e8eb" }));
      picture.append(text(percent(level), left - 6, y(level) + 4, "end"));
    }
    const every = Math.ceil((labels.length * (labels.reduce((most, one) => Math.max(most, one.length), 0) + 4)) / 100);
    range(labels.length).filter((i) => i % every === 0).forEach((i) => picture.append(text(labels[i], x(i), bottom + 16, i || labels[0].length < 12 ? "middle" : "start")));
    picture.append(text(name, (left + right) / 2, height - 4, "middle"));
    picture.append(svg("path", { d: `M${x(state.at[along])} ${top}V${bottom}`, stroke: "#1d262d", "stroke-dasharray": "4 3" }));
    state.view.order.slice(0, data.drawn).forEach((input, rank) => {
      const shares = places.map((at) => (varies(at) ? share(state.estimator, input, at) : NaN));
      const steps = shares.map((one, i) => (Number.isNaN(one) ? "" : `${shares[i - 1] >= 0 ? "L" : "M"}${x(i)} ${y(one)}h0`));
      const look = { fill: "none", stroke: colour(input), "stroke-width": 2, "stroke-linecap": "round" };
      picture.append(svg("path", { class: "line", d: steps.join(""), ...look }));
      const here = shares[state.at[along]];
      if (here >= 0) picture.append(svg("circle", { cx: x(state.at[along]), cy: y(here), r: 3.5, fill: colour(input) }));
      picture.append(text(data.inputs[input], right + 14, top + 12 + 18 * rank, "start", colour(input)));
    });
    picture.addEventListener("click", (event) => {
      const box = picture.getBoundingClientRect();
      const fraction = (((event.clientX - box.left) * width) / box.width - left) / (right - left);
      state.at[along] = Math.round(Math.min(1, Math.max(0, fraction)) * (labels.length - 1));
      controls.querySelectorAll(".own select")[along].selectedIndex = state.at[along];
      draw();
    });
    return picture;
  }

  function draw() {
    const parts = state.view.dims[state.along]?.labels.length > 1 ? [chart()] : [];
    const size = (input) => share(state.estimator, input) || 0;
    const inputs = range(data.inputs.length).sort((one, other) => size(other) - size(one));
    if (!varies(state.at)) {
      parts.push(html("p", {}, "This value is missing, or the same in every run that was held out, so there is nothing to rank."));
    } else {
      if (Number.isNaN(share(state.estimator, 0)))
        parts.push(html("p", {}, "No fit is good enough to give shares here."));
      parts.push(ranking(inputs.slice(0, MOST_ROWS)), estimators(inputs.slice(0, 6)));
      if (has("second") && inputs.length > 1) parts.push(pairs(inputs.slice(0, MOST_PAIRED)));
    }
    panel.replaceChildren(...parts);
  }

  controls.append(
    menu("variable", data.views.map((view) => view.name), 0, (i) => open(data.views[i])),
    menu("estimator", ["consensus", ...data.estimators], 0, (i) => (state.estimator = i - 1)),
    html("span", { class: "own" }),
  );
  open(data.views[0]);
  draw();
})();
