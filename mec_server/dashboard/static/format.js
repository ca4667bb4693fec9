// Formatting of numbers and times, and the route: the URL fragment, which stores all page state.

export const PLACEHOLDER = "–";
const withPlaceholder = (format) => (value) => (value == null ? PLACEHOLDER : format(value));

export const formatInteger = withPlaceholder((value) => Math.round(value).toLocaleString("en"));
export const formatNumber = withPlaceholder((value) => {
  const rounded = Number(value.toPrecision(3));
  const needsExponent = rounded && (Math.abs(rounded) >= 1e6 || Math.abs(rounded) < 1e-4);
  return needsExponent ? rounded.toExponential() : String(rounded);
});
export const formatPercent = withPlaceholder((value) => `${(100 * value).toFixed(1)}%`);
export const formatCelsius = withPlaceholder((value) => `${Math.round(value)} °C`);
export const formatBytes = withPlaceholder((value) => {
  const power = Math.min(4, Math.floor(Math.log10(Math.max(value, 1)) / 3));
  return `${formatNumber(value / 1000 ** power)} ${["B", "kB", "MB", "GB", "TB"][power]}`;
});
export const formatMemory = withPlaceholder((value) =>
  value < 1000 * 2 ** 20
    ? `${formatInteger(value / 2 ** 20)} MiB`
    : `${formatNumber(value / 2 ** 30)} GiB`,
);
export const formatDuration = withPlaceholder((value) => {
  if (value && value < 1) return `${formatNumber(value * 1000)} ms`;
  return value < 120 ? `${formatNumber(value)} s` : `${formatNumber(value / 60)} min`;
});

export const formatCount = (count, noun) =>
  `${formatInteger(count)} ${noun}${count === 1 ? "" : "s"}`;
/** Formats a metric that is not a percentage, as `format_metric` does on the server. */
export const formatScore = withPlaceholder((value) =>
  value === 0 || (Math.abs(value) >= 1e-3 && Math.abs(value) < 1e6)
    ? value.toFixed(3)
    : value.toExponential(2).replace(/([+-])(\d)$/, "$10$2"),
);
export const getScoreFormatter = (job) => (job.score === "accuracy" ? formatPercent : formatScore);
export const capitalise = (text) => text.charAt(0).toUpperCase() + text.slice(1);
export const formatMetricName = (name) =>
  ({ r2: "R²", f1: "F1" })[name] ??
  capitalise(
    name
      .replaceAll("_", " ")
      .replace(/\b(auc|cpu|mae|mse|rmse|roc)\b/g, (word) => word.toUpperCase())
      .replace(/\bmib\b/, "MiB"),
  );
export const formatTimestamp = (seconds) =>
  new Date(seconds * 1000).toLocaleString("sv", { timeZoneName: "shortOffset" }); // as ISO 8601

/** Formats a Unix time as "in 3 days" or "5 minutes ago". */
export function formatRelativeTime(seconds) {
  const secondsFromNow = seconds - Date.now() / 1000;
  const units = Object.entries({ day: 86400, hour: 3600, minute: 60 });
  const [unit, size] = units.find(([, size]) => Math.abs(secondsFromNow) >= 2 * size) ?? [
    "second",
    1,
  ];
  const span = formatCount(Math.round(Math.abs(secondsFromNow) / size), unit);
  return secondsFromNow > 0 ? `in ${span}` : `${span} ago`;
}

export const getRoute = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));

export function buildHref(keys) {
  return `#${new URLSearchParams(Object.entries(keys).filter(([, value]) => value))}`;
}

/** Returns the current route with `changes` applied. */
export const buildHrefWith = (changes) => buildHref({ ...getRoute(), ...changes });
