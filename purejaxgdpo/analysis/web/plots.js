const themed = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
const onThemeChange = (redraw) => matchMedia("(prefers-color-scheme: dark)").addEventListener("change", redraw);
const plotTheme = () => ({ paper_bgcolor: "transparent", plot_bgcolor: "transparent", font: { color: themed("ink"), size: 12 } });

function shown(value) {
  if (value == null) return "–";
  return value && Math.abs(value) < 1e-3 ? value.toExponential(2) : Number(value.toPrecision(4));
}
