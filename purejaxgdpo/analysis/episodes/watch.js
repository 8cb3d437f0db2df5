const { episodes, viewers, hasClock } = JSON.parse(document.getElementById("content").textContent);
const [play, scrub, clock, speed, span, plots] = ["play", "scrub", "clock", "speed", "window", "plots"].map((id) =>
  document.getElementById(id),
);
const TICK = Math.min(...episodes.map((episode) => episode.seconds));
const TICKS = Math.round(Math.max(...episodes.map((episode) => episode.steps * episode.seconds)) / TICK);
const UNIT = hasClock ? TICK : 1; // Of the plots' axis, for each tick.
const MARGIN = { l: 52, r: 8, t: 0, b: 22 };
const LABEL = 20; // Pixels above each row of a chart.
const charts = [];
const views = [];
let tick = 1;
let playing = null;
let range = [0, 0];

const colorOf = (index) => `var(--series${index % 4})`;
const stepOf = (episode) => Math.max(0, Math.min(episode.steps, Math.round((tick * TICK) / episode.seconds)) - 1);
const commandOf = (index, name) => Object.hasOwn(episodes[index].commands, name) && episodes[index].commands[name];
const timesOf = (episode) => Array.from({ length: episode.steps }, (_, step) => ((step + 1) * episode.seconds * UNIT) / TICK);

function add(parent, tag, properties = {}, style = {}) {
  const element = Object.assign(parent.appendChild(document.createElement(tag)), properties);
  Object.assign(element.style, style);
  return element;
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
    this.element.onpointerdown = this.element.onpointermove = (event) => event.buttons && this.seekTo(event.clientX);
    charts.push(this);
  }

  setRows(rows) {
    this.rows = rows;
    this.rowHeight = LABEL + (this.isFootfall ? 9 * episodes.length : 48);
    this.labels.replaceChildren();
    this.values = rows.map(([name, series], row) => {
      const label = add(this.labels, "div", { className: "row" }, { top: `${row * this.rowHeight + 2}px` });
      add(label, "span", { className: "name", textContent: name });
      return series.map((_, index) => add(label, "span", { className: "value" }, { color: colorOf(index) }));
    });
  }

  draw() {
    const inner = this.rows.length * this.rowHeight;
    const axis = { gridcolor: themed("line"), zeroline: false };
    const xaxis = { ...axis, range, anchor: "free", position: 0, ticksuffix: hasClock ? " s" : "" };
    const size = { width: this.element.clientWidth, height: inner + MARGIN.b, margin: MARGIN };
    const layout = { ...plotTheme(), ...size, xaxis, showlegend: false };
    const traces = this.rows.flatMap(([name, series], row) => {
      const domain = [1 - ((row + 1) * this.rowHeight) / inner, 1 - (row * this.rowHeight + LABEL) / inner];
      const feet = this.isFootfall ? { visible: false, range: [episodes.length - 0.5, -0.5] } : {};
      layout[`yaxis${row + 1}`] = { ...axis, domain: domain.map((x) => Math.max(0, x)), nticks: 3, tickformat: ".3~g", ...feet };
      const lines = series.flatMap((values, index) => [this.trace(values, index), this.trace(commandOf(index, name), index, "dot")]);
      return lines.filter(Boolean).map((line) => ({ ...line, yaxis: `y${row + 1}` }));
    });
    Plotly.react(this.plot, traces, layout, { staticPlot: true });
  }

  trace(values, index, dash = "solid") {
    if (!values) return null;
    const [x, color] = [timesOf(episodes[index]), themed(`series${index % 4}`)];
    if (!this.isFootfall) return { x, y: values, mode: "lines", line: { color, width: 1.3, dash } };
    const half = (x[0] ?? 0) / 2;
    const stances = values.flatMap((down, step) => (down ? [x[step] - half, x[step] + half] : [null]));
    return { x: stances, y: stances.map((time) => (time === null ? null : index)), mode: "lines", line: { color, width: 7 } };
  }

  get width() {
    return this.element.clientWidth - MARGIN.l - MARGIN.r;
  }

  show() {
    this.cursor.style.left = `${MARGIN.l + (this.width * (tick * UNIT - range[0])) / (range[1] - range[0])}px`;
    if (this.isFootfall) return;
    this.rows.forEach(([name, series], row) =>
      series.forEach((values, index) => {
        const [step, command] = [stepOf(episodes[index]), commandOf(index, name)];
        this.values[row][index].textContent = shown(values?.[step]) + (command ? `, asked ${shown(command[step])}` : "");
      }),
    );
  }

  seekTo(x) {
    const share = Math.max(0.001, Math.min(1, (x - this.element.getBoundingClientRect().left - MARGIN.l) / this.width));
    pause();
    seek(Math.ceil((range[0] + share * (range[1] - range[0])) / UNIT - 1e-6));
  }
}

// One robot, in trimesh's viewer. That page keeps its three.js scene, camera and controls in global variables.
class View {
  constructor(figure, episode) {
    this.episode = episode;
    this.frame = add(figure, "iframe", { title: `${episode.label} in 3D`, srcdoc: viewers[episode.viewer].page });
    const waiting = setInterval(() => {
      if (!this.frame.contentWindow.controls) return;
      clearInterval(waiting);
      this.prepare(this.frame.contentWindow, viewers[episode.viewer]);
    }, 30);
  }

  prepare(inside, { colors, floor }) {
    const { THREE, scene, camera, controls } = (this.inside = inside);
    const { size, poses } = this.episode;
    for (const [name, [red, green, blue, opacity]] of Object.entries(colors)) {
      const color = new THREE.Color(red, green, blue).lerp(new THREE.Color(0.5, 0.5, 0.5), 0.3); // Black shows no shape.
      const look = { color, opacity, transparent: opacity < 1, flatShading: true, shininess: 10 };
      scene.getObjectByName(name).material = new THREE.MeshPhongMaterial(look);
    }
    inside.tracklight.intensity = 0;
    scene.add(new THREE.HemisphereLight(0xffffff, 0x333340, 0.9), new THREE.DirectionalLight(0xffffff, 0.6));
    scene.children.at(-2).position.set(0, 0, 1);
    scene.children.at(-1).position.set(1, -2, 2);
    this.tile = 2 ** Math.round(Math.log2(size / 1.5));
    const squares = new THREE.DataTexture(Uint8Array.from([1, 0, 0, 1].flatMap((x) => [128, 136, 152, 40 + 40 * x])), 2, 2);
    Object.assign(squares, { wrapS: THREE.RepeatWrapping, wrapT: THREE.RepeatWrapping, needsUpdate: true }).repeat.set(12, 12);
    const ground = new THREE.MeshBasicMaterial({ map: squares, transparent: true });
    this.grid = new THREE.Mesh(new THREE.PlaneGeometry(12 * this.tile, 12 * this.tile), ground);
    this.floor = new THREE.Group().add(this.grid);
    if (floor !== null) {
      const [x, y, z, w, ...axis] = floor;
      this.floor.position.set(x, y, z);
      this.floor.quaternion.set(...axis, w);
      scene.add(this.floor);
    }
    this.bodies = Array.from({ length: poses[0].length / 7 }, (_, body) => scene.getObjectByName(`body${body}`));
    const pale = new THREE.MeshPhongMaterial({ color: 0x2e9e5b, opacity: 0.4, transparent: true, flatShading: true });
    this.ghost = this.episode.ghost ? this.bodies.map((body, index) => (index ? body?.clone() : null)) : [];
    for (const body of this.ghost.filter(Boolean)) {
      body.traverse((part) => Object.assign(part, { name: `ghost-${part.name}`, material: pale }));
      scene.add(body);
    }
    Object.assign(camera, { fov: 35, near: size / 50, far: size * 100 }).updateProjectionMatrix();
    camera.up.set(0, 0, 1);
    controls.target.set(0, 0, 0);
    camera.position.set(0.95, -1.9, 0.65).multiplyScalar(size / Math.min(1, camera.aspect));
    controls.rotateSpeed = 3;
    controls.addEventListener("change", () => this.share());
    views.push(this);
    this.paint();
  }

  // The horizon stays level, and all views turn together.
  share() {
    const { camera, controls } = this.inside;
    const offset = camera.position.clone().sub(controls.target);
    for (const { inside } of views) {
      const isTurned = inside.camera.position.clone().sub(inside.controls.target).distanceTo(offset) > 1e-6;
      if (!isTurned && inside.camera.up.z === 1) continue;
      inside.camera.position.copy(inside.controls.target).add(offset);
      inside.camera.up.set(0, 0, 1);
      inside.camera.lookAt(inside.controls.target);
      inside.render();
    }
  }

  paint() {
    this.inside.scene.background.set(themed("page"));
    this.show();
  }

  show() {
    const { camera, controls, THREE } = this.inside;
    const [pose, ghost, middle] = ["poses", "ghost", "middle"].map((name) => this.episode[name]?.[stepOf(this.episode)]);
    place(this.bodies, pose);
    place(this.ghost, ghost);
    // The robot stays at the origin and the world moves, so that the camera is the user's alone.
    this.inside.scene.position.copy(new THREE.Vector3(...middle).negate());
    const onFloor = new THREE.Vector3(...middle).sub(this.floor.position).applyQuaternion(this.floor.quaternion.clone().conjugate());
    this.grid.position.copy(onFloor.setZ(0).divideScalar(this.tile).round().multiplyScalar(this.tile));
    if (camera.parent) camera.removeFromParent();
    camera.lookAt(controls.target);
    this.inside.render();
  }
}

function place(bodies, pose) {
  bodies.forEach((body, index) => {
    const [x, y, z, w, ...axis] = pose.slice(7 * index, 7 * index + 7);
    body?.position.set(x, y, z);
    body?.quaternion.set(...axis, w).normalize();
  });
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
      add(row, "th", { textContent: name, title: episode.label }, { color: colorOf(index) });
      for (const text of [frequency?.toFixed(2), duty_factor.toFixed(2), clearance === null ? null : (100 * clearance).toFixed(1)])
        add(row, "td", { textContent: text ?? "–" });
    }
  });
  if (!body.children.length) return;
  add(plots, "h2", { textContent: "Footfalls: a bar is a foot on the ground" });
  new Chart(rowsOf("footfalls", "Footfalls"), true);
  plots.appendChild(document.getElementById("gait")).hidden = false;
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

function seek(wanted, redraw = false) {
  tick = Math.max(1, Math.min(TICKS, wanted));
  scrub.value = tick;
  clock.value = hasClock ? `${(tick * TICK).toFixed(2)} s` : `step ${tick}`;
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

episodes.forEach((episode, index) => {
  const figure = add(document.getElementById("views"), "figure");
  const ending = episode.ending && `: ${episode.ending} at step ${episode.steps}`;
  const ghost = episode.ghost ? " (its clip is green)" : "";
  add(figure, "figcaption", { textContent: episode.label + ghost + ending }, { color: colorOf(index) });
  if (episode.poses) new View(figure, episode);
});
titlesOf("groups").forEach((title, rank) => {
  add(plots, "h2", { textContent: title });
  new Chart(rowsOf("groups", title));
  if (rank === 0) addGait();
});
addChoice();

scrub.max = TICKS;
scrub.oninput = () => (pause(), seek(Number(scrub.value)));
play.onclick = () => (playing ? pause() : start());
span.onchange = () => seek(tick);
onresize = onpageshow = () => seek(tick, true);
onThemeChange(() => (seek(tick, true), views.forEach((view) => view.paint())));
