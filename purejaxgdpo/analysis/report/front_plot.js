// Plotly reads tags in its labels, and a term's name must stay text.
const asText = (name) => name.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const shown = (value) => (value === null ? "–" : Number(value.toPrecision(4)));

for (const front of document.querySelectorAll(".front")) {
  const { axes, first, hovered, runs } = JSON.parse(front.querySelector("script").textContent);
  const [across, up, plot, command] = [".across", ".up", ".plot", ".command"].map((part) => front.querySelector(part));

  function draw() {
    const traces = runs.map((run) => ({
      name: run.name,
      mode: "markers",
      x: run.values.map((point) => point[across.value]),
      y: run.values.map((point) => point[up.value]),
      marker: { size: 9, symbol: run.unbeaten.map((unbeaten) => (unbeaten ? "circle" : "circle-open")) },
      text: run.values.map((point) => hovered.map((axis) => `${asText(axes[axis])}: ${shown(point[axis])}`).join("<br>")),
      hoverinfo: "text+name",
      customdata: run.commands,
    }));
    const axis = (choice) => ({ title: { text: asText(axes[choice.value]) }, zeroline: false });
    const layout = { xaxis: axis(across), yaxis: axis(up), hovermode: "closest", margin: { t: 30 } };
    return Plotly.react(plot, traces, layout, { responsive: true, displaylogo: false });
  }

  [across, up].forEach((choice, place) => {
    choice.append(...axes.map((name, index) => new Option(name, index)));
    choice.value = first[place];
    choice.onchange = draw;
  });
  draw().then(() =>
    plot.on("plotly_click", ({ points }) => {
      command.textContent = points[0].customdata;
      command.hidden = false;
    }),
  );
}
