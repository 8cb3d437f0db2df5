const themed = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
const onThemeChange = (redraw) => matchMedia("(prefers-color-scheme: dark)").addEventListener("change", redraw);
const plotTheme = () => ({ paper_bgcolor: "transparent", plot_bgcolor: "transparent", font: { color: themed("ink"), size: 12 } });
const shown = (value) => (value == null ? "–" : Number(value.toPrecision(4)));
