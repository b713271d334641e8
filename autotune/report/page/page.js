"use strict";
const charts = JSON.parse(document.getElementById("charts").textContent);
const axis = document.getElementById("axis");
const PRINTED_WIDTH = 680;

// A chart names its colours by the style sheet's variables.
function themed(value, style) {
  return JSON.parse(JSON.stringify(value), (key, inner) =>
    key.endsWith("color") && /^--[a-z-]+$/.test(inner) ? style.getPropertyValue(inner).trim() : inner);
}

function draw() {
  const style = getComputedStyle(document.documentElement);
  const printing = matchMedia("print").matches;
  const touch = matchMedia("(pointer: coarse)").matches;
  return Promise.all([...document.querySelectorAll("[data-chart]")].map((place) => {
    const front = place.dataset.chart === "front";
    const { data, layout } = front ? charts.front[axis.value] : charts[place.dataset.chart];
    const lines = { gridcolor: "--line", zerolinecolor: "--line", automargin: true, fixedrange: touch || !front };
    const whole = {
      ...layout,
      width: printing ? PRINTED_WIDTH : place.clientWidth,
      height: place.clientHeight,
      margin: { l: 50, r: 14, t: 10, b: 40 },
      paper_bgcolor: "--paper",
      plot_bgcolor: "--paper",
      font: { family: "system-ui, sans-serif", size: 12, color: "--ink-soft" },
      hoverlabel: { bgcolor: "--panel", bordercolor: "--line", font: { color: "--ink" }, align: "left" },
      hovermode: "closest",
      showlegend: true,
      legend: { orientation: "h", x: 0, y: 1.03, yanchor: "bottom", ...layout.legend },
      xaxis: { ...lines, ...layout.xaxis },
      yaxis: { ...lines, ...layout.yaxis },
    };
    return Plotly.react(place, themed(data, style), themed(whole, style), { displayModeBar: false });
  }));
}

function choose({ points }) {
  document.querySelector(".chosen")?.classList.remove("chosen");
  const row = document.getElementById(`trial-${points[0].customdata}`);
  row.classList.add("chosen");
  row.scrollIntoView({ block: "center" });
}

function sortBy(head) {
  const sign = head.ariaSort === "ascending" ? -1 : 1;
  for (const other of head.parentNode.cells) other.ariaSort = null;
  head.ariaSort = sign > 0 ? "ascending" : "descending";
  const body = head.closest("table").tBodies[0];
  const words = new Intl.Collator("en", { numeric: true });
  const rows = [...body.rows].map((row) => ({ row, cell: row.cells[head.cellIndex] }));
  rows.sort(({ cell: first }, { cell: second }) => {
    const [a, b] = [first.dataset.value, second.dataset.value];
    if (a === undefined) return sign * words.compare(first.textContent, second.textContent);
    return (a === "") - (b === "") || sign * (a - b); // what was not measured goes last
  });
  body.replaceChildren(...rows.map(({ row }) => row));
}

for (const head of document.querySelectorAll("#trials th")) head.onclick = () => sortBy(head);
axis?.addEventListener("change", draw);
addEventListener("resize", draw);
for (const query of ["print", "(prefers-color-scheme: dark)"]) matchMedia(query).addEventListener("change", draw);
draw().then(() => {
  document.querySelector('[data-chart="front"]')?.on("plotly_click", choose);
  document.body.dataset.drawn = "true";
});
