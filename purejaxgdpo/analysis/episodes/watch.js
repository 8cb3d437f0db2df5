// The page's clock and its controls. charts.js draws the plots, and views.js the robots.
const { episodes, viewers, hasClock, dashes } = JSON.parse(document.getElementById("content").textContent);
const byId = (id) => document.getElementById(id);
const [play, scrub, clock, speed, span, plots] = ["play", "scrub", "clock", "speed", "window", "plots"].map(byId);
const isCompared = episodes.length > 1;
const TICK = Math.min(...episodes.map((episode) => episode.seconds));
const TICKS = Math.round(Math.max(...episodes.map((episode) => episode.steps * episode.seconds)) / TICK);
const UNIT = hasClock ? TICK : 1; // Of the plots' axis, for each tick.
let tick = 1;
let playing = null;
let range = [0, 0];

const colorOf = (index) => `var(--series${index})`;
const hasEnded = (episode) => Math.round((tick * TICK) / episode.seconds) > episode.steps;
const timeText = (ticks) => (hasClock ? `${(ticks * TICK).toFixed(2)} s` : `step ${ticks}`);
const stepOf = (episode) => Math.max(0, Math.min(episode.steps, Math.round((tick * TICK) / episode.seconds)) - 1);
const commandOf = (episode, name) => (Object.hasOwn(episode.commands, name) ? episode.commands[name] : null);
const timesOf = (episode) => Array.from({ length: episode.steps }, (_, step) => ((step + 1) * episode.seconds * UNIT) / TICK);

function add(parent, tag, properties = {}, style = {}) {
  const element = Object.assign(parent.appendChild(document.createElement(tag)), properties);
  Object.assign(element.style, style);
  return element;
}

function rowsOf(part, title) {
  const own = episodes.map((episode) => new Map(new Map(episode[part]).get(title)));
  return [...new Set(own.flatMap((series) => [...series.keys()]))].map((name) => [name, own.map((series) => series.get(name))]);
}

const titlesOf = (part) => [...new Set(episodes.flatMap((episode) => episode[part].map(([title]) => title)))];

function addGait() {
  const body = document.querySelector("#gait tbody");
  episodes.forEach((episode, index) => {
    episode.footfalls = [["Footfalls", episode.feet.map((foot) => [foot.name, foot.on_ground])]];
    for (const { name, frequency, duty_factor, clearance } of episode.feet) {
      const row = add(body, "tr");
      add(row, "th", { textContent: isCompared ? `${episode.letter}\u00a0${name}` : name, title: episode.label }, { color: colorOf(index) });
      for (const text of [frequency?.toFixed(2), duty_factor.toFixed(2), clearance === null ? null : (100 * clearance).toFixed(1)])
        add(row, "td", { textContent: text ?? "–" });
    }
  });
  if (!body.children.length) return;
  add(plots, "h2", { textContent: "Footfalls: a bar is a foot on the ground" });
  new Chart(rowsOf("footfalls", "Footfalls"), true);
  plots.appendChild(byId("gait")).hidden = false;
}

function addChoice() {
  const menu = add(add(plots, "h2"), "select", { id: "choice", autocomplete: "off", ariaLabel: "What to plot" });
  menu.append(...titlesOf("choices").map((title) => new Option(title)));
  const chart = new Chart(rowsOf("choices", menu.value));
  menu.onchange = () => {
    chart.setRows(rowsOf("choices", menu.value));
    chart.draw();
    chart.show();
  };
}

function addFigure(episode, index, isIn3d) {
  const figure = add(byId("views"), "figure");
  const caption = add(figure, "figcaption", {}, { color: colorOf(index) });
  if (isCompared) {
    const dash = dashes[index].map((length) => 2 * length).join(" ");
    const sample = `<path d="M0 4H26" stroke="currentColor" stroke-width="2" stroke-dasharray="${dash}"/>`;
    caption.innerHTML = `<b>${episode.letter}</b><svg width="26" height="8" aria-hidden="true">${sample}</svg>`;
  }
  add(caption, "b", { textContent: episode.label });
  if (episode.ghost && isIn3d) caption.append(" (its clip is green)");
  if (episode.poses && isIn3d) new View(figure, episode);
  const ending = `${episode.ending} at ${timeText(Math.round((episode.steps * episode.seconds) / TICK))}`;
  add(figure, "div", { className: "ended", textContent: `Ended: it ${ending}` });
  return figure;
}

function seek(wanted, redraw = false) {
  tick = Math.max(1, Math.min(TICKS, wanted));
  scrub.value = tick;
  clock.value = timeText(tick);
  episodes.forEach((episode, index) => figures[index].classList.toggle("has-ended", stepOf(episode) === episode.steps - 1));
  const length = Math.min(Number(span.value) || TICKS, TICKS);
  const first = Math.floor((tick - 1) / length) * length;
  if (redraw || range[0] !== first * UNIT || range[1] !== (first + length) * UNIT) {
    range = [first * UNIT, (first + length) * UNIT];
    charts.forEach((chart) => chart.draw());
  }
  [...charts, ...views].forEach((part) => part.show());
}

function pause() {
  cancelAnimationFrame(playing);
  [playing, play.textContent] = [null, "Play"];
}

function start() {
  let [exact, last] = [tick < TICKS ? tick : 1, performance.now()];
  play.textContent = "Pause";
  playing = requestAnimationFrame(function frame(now) {
    exact += (Math.max(0, Math.min(now - last, 200)) / 1000 / TICK) * speed.value;
    last = now;
    playing = requestAnimationFrame(frame);
    if (Math.floor(exact) !== tick) seek(Math.floor(exact));
    if (exact >= TICKS) pause();
  });
}

const isIn3d = viewers.length > 0 && hasWebGl();
byId("no-webgl").hidden = isIn3d || !viewers.length;
byId("reset").hidden = !isIn3d;
document.querySelector("main").classList.toggle("in-3d", isIn3d);
byId("views").style.cssText = `--columns: ${Math.min(episodes.length, 2)}; --rows: ${Math.ceil(episodes.length / 2)}`;
const figures = episodes.map((episode, index) => addFigure(episode, index, isIn3d));

titlesOf("groups").forEach((title, rank) => {
  const rows = rowsOf("groups", title);
  const hasCommands = rows.some(([name]) => episodes.some((episode) => commandOf(episode, name)));
  add(plots, "h2", { textContent: title });
  if (hasCommands) add(plots, "p", { textContent: "The wide grey line is the command." });
  new Chart(rows);
  if (rank === 0) addGait();
});
addChoice();

scrub.max = TICKS;
scrub.oninput = () => (pause(), seek(Number(scrub.value)));
play.onclick = () => (playing ? pause() : start());
span.onchange = () => seek(tick);
byId("reset").onclick = () => {
  views.forEach((view) => view.reset());
  views.forEach((view) => view.show());
};
onpageshow = () => seek(tick, true);
// A phone resizes the window whenever its address bar slides away, and only a new width needs new plots.
let drawnWidth = innerWidth;
onresize = () => {
  seek(tick, innerWidth !== drawnWidth);
  drawnWidth = innerWidth;
};
onThemeChange(() => (seek(tick, true), views.forEach((view) => view.paint())));
