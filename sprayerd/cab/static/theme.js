// A classic script, so that the night theme applies before the first paint.
document.documentElement.dataset.theme = localStorage.getItem("theme") ?? "day";
