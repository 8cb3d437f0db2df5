// Plotly reads tags in its labels, and a term's name must stay text.
const asText = (name) => name.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const SYMBOLS = ["circle", "square", "triangle-up", "diamond"];

// Whether each point is one that no other beats. A point is its gains on the two axes.
function unbeaten(points) {
  const beats = (a, b) => a[0] >= b[0] && a[1] >= b[1] && (a[0] > b[0] || a[1] > b[1]);
  return points.map((point) => !points.some((other) => beats(other, point)));
}

// A short number on the loose side of a value, so that the value itself keeps to it as a limit.
function looseBound(value, sign) {
  const unit = 10 ** (Math.floor(Math.log10(Math.abs(value) || 1)) - 2);
  return Number((sign * Math.floor((sign * value) / unit) * unit).toPrecision(4));
}

document.querySelectorAll(".front").forEach((front, number) => {
  const { axes, first, runs } = JSON.parse(front.querySelector("script").textContent);
  const part = (name) => front.querySelector(`.${name}`);
  const [across, up, acrossWay, upWay, point] = ["across", "up", "across-way", "up-way", "point"].map(part);
  const menus = [across, up, acrossWay, upWay, point];
  const plot = part("plot");

  // A preference's share is no result, so on its axis nothing is better or worse.
  const isJudged = () => across.value !== up.value && [across, up].every((menu) => axes[menu.value].sign);

  function trace(run, index) {
    const [x, y] = [across, up].map((menu) => run.values.map((values) => values[menu.value]));
    const gains = x.map((_, at) => [(x[at] ?? NaN) * acrossWay.value, (y[at] ?? NaN) * upWay.value]);
    const symbol = unbeaten(gains).map((isBest) => SYMBOLS[index] + (isBest || !isJudged() ? "" : "-open"));
    const marker = { size: 9, color: themed(`series${index}`), symbol };
    return { x, y, name: run.name, mode: "markers", marker, hovertemplate: "%{x:.4g}, %{y:.4g}" };
  }

  function limitLines(menu, own, other) {
    return axes[menu.value].levels.map(([value, text]) => ({
      type: "line",
      [`${own}0`]: value,
      [`${own}1`]: value,
      [`${other}ref`]: "paper",
      [`${other}0`]: 0,
      [`${other}1`]: 1,
      line: { color: themed("ink"), width: 1, dash: "dash" },
      label: { text: asText(text), textposition: "end" },
    }));
  }

  function draw() {
    acrossWay.hidden = upWay.hidden = part("hollow-note").hidden = !isJudged();
    const traces = runs.map(trace);
    const [run, index] = point.value.split(" ");
    const values = runs[run]?.values[index];
    if (values) {
      const marker = { size: 20, symbol: "circle-open", color: themed("ink"), line: { width: 3 } };
      const place = { x: [values[across.value]], y: [values[up.value]] };
      traces.push({ ...place, marker, mode: "markers", hoverinfo: "skip", showlegend: false });
      describe(runs[run], index);
    }
    part("chosen").hidden = !values;
    history.replaceState({ ...history.state, [number]: menus.map((menu) => menu.value) }, "");

    const look = { zeroline: false, gridcolor: themed("line"), automargin: true, fixedrange: true };
    const [xaxis, yaxis] = [across, up].map((menu) => ({ ...look, title: { text: asText(axes[menu.value].title) } }));
    const legend = { orientation: "h", y: 1, yanchor: "bottom" };
    const shapes = [...limitLines(across, "x", "y"), ...limitLines(up, "y", "x")];
    const frame = { margin: { t: 30, r: 10, l: 50, b: 45 }, hovermode: "closest", dragmode: false };
    const layout = { ...plotTheme(), ...frame, xaxis, yaxis, legend, shapes };
    return Plotly.react(plot, traces, layout, { responsive: true, displayModeBar: false });
  }

  function describe(run, index) {
    const values = run.values[index];
    part("command").textContent = run.exports[index];
    part("picking").hidden = !isJudged() || values[up.value] === null;
    const aim = `--${acrossWay.value > 0 ? "maximize" : "minimize"} ${axes[across.value].word}`;
    const bound = `${axes[up.value].word}=${looseBound(values[up.value], upWay.value)}`;
    part("pick").textContent = `${run.pick} ${aim} --${upWay.value > 0 ? "at-least" : "at-most"} ${bound}`;
    const body = front.querySelector("tbody");
    body.replaceChildren();
    values.forEach((value, axis) => {
      const row = body.insertRow();
      row.insertCell().textContent = axes[axis].title;
      row.insertCell().textContent = shown(value);
    });
  }

  // A finger is wider than a point, so a tap anywhere in the plot takes the nearest one.
  function chooseNearest({ clientX, clientY }) {
    const box = plot.querySelector(".nsewdrag").getBoundingClientRect();
    if (clientX < box.left || clientX > box.right || clientY < box.top || clientY > box.bottom) return;
    const share = (value, { range: [low, high] }) => ((value ?? NaN) - low) / (high - low);
    let least = Infinity;
    plot.data.slice(0, runs.length).forEach(({ x, y, visible }, run) => {
      if (visible === "legendonly") return;
      x.forEach((_, index) => {
        const right = box.left + box.width * share(x[index], plot.layout.xaxis) - clientX;
        const down = box.bottom - box.height * share(y[index], plot.layout.yaxis) - clientY;
        if (Math.hypot(right, down) < least) [least, point.value] = [Math.hypot(right, down), `${run} ${index}`];
      });
    });
    draw();
  }

  // The browser's history keeps the choices, so that Back finds the menus and the plot as they were left.
  function restore() {
    const usual = [...first, ...first.map((axis) => axes[axis].sign || 1), ""];
    menus.forEach((menu, place) => {
      menu.value = (history.state?.[number] ?? usual)[place];
      if (menu.selectedIndex < 0) menu.value = usual[place];
    });
    draw();
  }

  for (const [menu, way] of [[across, acrossWay], [up, upWay]]) {
    menu.append(...axes.map((axis, index) => new Option(axis.title, index)));
    way.append(new Option("more is better", 1), new Option("less is better", -1));
    menu.addEventListener("change", () => (way.value = axes[menu.value].sign || 1));
  }
  point.append(new Option("none", ""));
  runs.forEach((run, index) => {
    point.append(...run.preferences.map((text, at) => new Option(`${run.name}: ${text}`, `${index} ${at}`)));
  });
  for (const menu of menus) menu.addEventListener("change", draw);
  // Plotly covers the page while a button is down, so the release comes to the window. A swipe that scrolls has none.
  let isPressed = false;
  addEventListener("pointerdown", ({ target }) => (isPressed = plot.contains(target)), { capture: true });
  addEventListener("pointerup", (event) => isPressed && chooseNearest(event), { capture: true });
  addEventListener("pageshow", restore);
  onThemeChange(draw);
  restore();
});
