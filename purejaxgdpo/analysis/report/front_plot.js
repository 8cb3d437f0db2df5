// Plotly reads tags in its labels, and a term's name must stay text.
const asText = (name) => name.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

document.querySelectorAll(".front").forEach((front, number) => {
  const { axes, first, runs } = JSON.parse(front.querySelector("script").textContent);
  const [across, up, point, plot, chosen] = [".across", ".up", ".point", ".plot", ".chosen"].map((x) => front.querySelector(x));
  const menus = [across, up, point];

  function draw() {
    const place = (points) => ({ x: points.map((x) => x[across.value]), y: points.map((x) => x[up.value]) });
    const traces = runs.map((run, index) => ({
      ...place(run.values),
      name: run.name,
      mode: "markers",
      marker: { size: 9, color: themed(`series${index}`), symbol: run.unbeaten.map((x) => (x ? "circle" : "circle-open")) },
      text: run.preferences.map(asText),
      hovertemplate: "%{text}<br>%{x:.4g}, %{y:.4g}",
    }));
    const [run, index] = point.value.split(" ");
    const values = runs[run]?.values[index];
    const ring = { size: 20, symbol: "circle-open", color: themed("ink"), line: { width: 3 } };
    if (values) traces.push({ ...place([values]), name: "chosen", marker: ring, mode: "markers", hoverinfo: "skip", showlegend: false });
    describe(values, runs[run]?.commands[index]);
    history.replaceState({ ...history.state, [number]: menus.map((menu) => menu.value) }, "");

    const axis = (menu) => ({ title: { text: asText(axes[menu.value]) }, zeroline: false, gridcolor: themed("line"), automargin: true });
    const frame = { margin: { t: 30, r: 10, l: 50, b: 45 }, legend: { orientation: "h", y: 1, yanchor: "bottom" } };
    const layout = { ...plotTheme(), ...frame, xaxis: axis(across), yaxis: axis(up), hovermode: "closest", dragmode: false };
    return Plotly.react(plot, traces, layout, { responsive: true, displayModeBar: false });
  }

  function describe(values, command) {
    chosen.hidden = !values;
    chosen.querySelector(".command").textContent = command ?? "";
    const body = chosen.querySelector("tbody");
    body.replaceChildren();
    values?.forEach((value, axis) => {
      const row = body.insertRow();
      [row.insertCell().textContent, row.insertCell().textContent] = [axes[axis], shown(value)];
    });
  }

  // The browser's history keeps the choices, so that Back finds the menus and the plot as they were left.
  function restore() {
    const saved = history.state?.[number] ?? [...first, ""];
    menus.forEach((menu, place) => {
      menu.value = saved[place];
      if (menu.selectedIndex < 0) menu.value = [...first, ""][place];
    });
    return draw();
  }

  for (const menu of [across, up]) menu.append(...axes.map((name, index) => new Option(name, index)));
  point.append(new Option("none", ""));
  runs.forEach((run, index) => point.append(...run.preferences.map((text, at) => new Option(`${run.name}: ${text}`, `${index} ${at}`))));
  for (const menu of menus) menu.onchange = draw;
  addEventListener("pageshow", restore);
  onThemeChange(draw);
  restore().then(() =>
    plot.on("plotly_click", ({ points: [{ curveNumber, pointNumber }] }) => {
      point.value = `${curveNumber} ${pointNumber}`;
      draw();
    }),
  );
});
