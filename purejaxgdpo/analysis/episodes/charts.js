const MARGIN = { l: 56, r: 12, t: 0, b: 22 };
const TEXT_LINE = 17; // Pixels, like all sizes here.
const PLOT_HEIGHT = 58;
const FOOTFALL_HEIGHT = 13;
const charts = [];

// Round ends around some values, so that even a low plot has a tick at its bottom and one at its top.
function roundEnds(values) {
  const known = values.filter((value) => value !== null);
  let low = known.reduce((a, b) => Math.min(a, b), known[0] ?? 0);
  let high = known.reduce((a, b) => Math.max(a, b), low);
  if (low === high) [low, high] = [Math.min(low, 0), Math.max(high, 0) || (low ? 0 : 1)];
  const power = 10 ** Math.floor(Math.log10((high - low) / 4));
  const step = [1, 2, 5, 10].map((factor) => factor * power).find((size) => size >= (high - low) / 6);
  return [Math.floor(low / step), Math.ceil(high / step)].map((count) => Number((count * step).toPrecision(6)));
}

// Rows of plots on one time axis. Each row is a name, and for each episode its values or nothing.
class Chart {
  constructor(rows, isFootfall = false) {
    this.element = add(plots, "div", { className: "chart" });
    this.plot = add(this.element, "div");
    this.labels = add(this.element, "div");
    this.cursor = add(this.element, "div", { className: "cursor" });
    this.isFootfall = isFootfall;
    this.setRows(rows);
    // A mouse may drag. A finger seeks only by a tap, since its swipe is for scrolling.
    this.element.onclick = (event) => this.seekTo(event.clientX);
    this.element.onpointermove = (event) => event.pointerType === "mouse" && event.buttons && this.seekTo(event.clientX);
    charts.push(this);
  }

  setRows(rows) {
    this.labels.replaceChildren();
    this.rows = rows.map(([name, series]) => {
      const label = add(this.labels, "div", { className: "row" });
      const title = add(label, "span", { className: "name", textContent: name, title: name });
      const values = series.map((_, index) => (this.isFootfall ? null : this.addReading(label, index)));
      const commands = episodes.map((episode) => commandOf(episode, name));
      const ends = this.isFootfall ? null : roundEnds([...series, ...commands].flatMap((values) => values ?? []));
      return { name, series, commands, ends, label, title, values };
    });
  }

  addReading(label, index) {
    const reading = add(label, "span", { className: "reading" }, { color: colorOf(index) });
    if (isCompared) add(reading, "b", { textContent: `${episodes[index].letter} ` });
    return add(reading, "span", { className: "value" });
  }

  draw() {
    // Where the episodes' values have no room beside a row's name, they get a line of their own.
    const isNarrow = !this.isFootfall && this.element.clientWidth < 220 + 90 * episodes.length;
    this.element.classList.toggle("narrow", isNarrow);
    const above = TEXT_LINE * (isNarrow ? 2 : 1) + (this.isFootfall ? 2 : 6);
    const rowHeight = above + (this.isFootfall ? FOOTFALL_HEIGHT * episodes.length : PLOT_HEIGHT);
    const inner = this.rows.length * rowHeight;

    const axis = { gridcolor: themed("line"), zeroline: false };
    const xaxis = { ...axis, range, nticks: 7, anchor: "free", position: 0, ticksuffix: hasClock ? " s" : "" };
    const size = { width: this.element.clientWidth, height: inner + MARGIN.b, margin: MARGIN };
    const layout = { ...plotTheme(), ...size, xaxis, showlegend: false };
    const traces = this.rows.flatMap((row, place) => {
      row.label.style.top = `${place * rowHeight + 2}px`;
      const domain = [Math.max(0, 1 - ((place + 1) * rowHeight) / inner), 1 - (place * rowHeight + above) / inner];
      layout[`yaxis${place + 1}`] = { ...axis, domain, ...this.upAxis(row) };
      const own = this.isFootfall ? row.series.map(footfallTrace) : this.lineTraces(row);
      return own.filter(Boolean).map((trace) => ({ ...trace, yaxis: `y${place + 1}` }));
    });
    Plotly.react(this.plot, traces, layout, { staticPlot: true });
  }

  upAxis({ ends }) {
    if (this.isFootfall) {
      const ticks = { tickvals: [...episodes.keys()], ticktext: episodes.map((episode) => episode.letter) };
      return { ...ticks, visible: isCompared, showgrid: false, range: [episodes.length - 0.5, -0.5] };
    }
    const [low, high] = ends;
    const hasRoomForZero = Math.min(-low, high) > 0.3 * (high - low);
    const tickvals = hasRoomForZero ? [low, 0, high] : ends;
    return { tickvals, tickformat: ".4~g", range: [low - 0.12 * (high - low), high + 0.08 * (high - low)] };
  }

  lineTraces({ series, commands }) {
    const wide = { color: themed("plain"), width: 5 };
    const asked = commands.map((y, index) => y && { x: timesOf(episodes[index]), y, mode: "lines", line: wide, opacity: 0.5 });
    return [...asked, ...series.map(lineTrace), ...(isCompared ? series.map(letterTrace) : [])];
  }

  get width() {
    return this.element.clientWidth - MARGIN.l - MARGIN.r;
  }

  show() {
    this.cursor.style.left = `${MARGIN.l + (this.width * (tick * UNIT - range[0])) / (range[1] - range[0])}px`;
    if (this.isFootfall) return;
    for (const { name, series, commands, title, values } of this.rows) {
      const asked = new Set();
      episodes.forEach((episode, index) => {
        values[index].textContent = hasEnded(episode) ? "ended" : shown(series[index]?.[stepOf(episode)]);
        if (commands[index] && !hasEnded(episode)) asked.add(shown(commands[index][stepOf(episode)]));
      });
      title.textContent = asked.size ? `${name}, asked ${[...asked].join(" and ")}` : name;
    }
  }

  seekTo(x) {
    const share = Math.max(0.001, Math.min(1, (x - this.element.getBoundingClientRect().left - MARGIN.l) / this.width));
    pause();
    seek(Math.ceil((range[0] + share * (range[1] - range[0])) / UNIT - 1e-6));
  }
}

function lineTrace(y, index) {
  const dash = dashes[index].map((length) => `${1.4 * length}px`).join(",") || "solid";
  return y && { x: timesOf(episodes[index]), y, mode: "lines", line: { color: themed(`series${index}`), width: 1.4, dash } };
}

// A dash is hard to see on a jagged line, so each also carries its letter, at a place of its own.
function letterTrace(values, index) {
  const times = timesOf(episodes[index]);
  const wanted = range[0] + ((index + 0.5) / episodes.length) * (range[1] - range[0]);
  const step = times.findLastIndex((time) => time <= wanted);
  if (!values || step < 0 || times[step] < range[0]) return null;
  const color = themed(`series${index}`);
  const look = { marker: { size: 15, color: themed("page"), line: { color, width: 1 } }, textfont: { color, size: 11 } };
  return { x: [times[step]], y: [values[step]], text: episodes[index].letter, mode: "markers+text", cliponaxis: false, ...look };
}

function footfallTrace(onGround, index) {
  if (!onGround) return null;
  const times = timesOf(episodes[index]);
  const half = times[0] / 2;
  const x = onGround.flatMap((isDown, step) => (isDown ? [times[step] - half, times[step] + half] : [null]));
  const line = { color: themed(`series${index}`), width: 9 };
  return { x, y: x.map((time) => (time === null ? null : index)), mode: "lines", line };
}
