// Replaces each chart's picture with a live one, which has tooltips and controls.
(async () => {
  // On a phone, labels take two lines and the plot gets narrower, so that text keeps its size.
  const twoLines = {
    labelExpr: "split(replace(replace(replace(datum.label, ' + ', '\\n+ '), ' (cascade', '\\n(cascade'), ' → ', '\\n→ '), '\\n')",
    labelOffset: { expr: "test(/ \\+ | → | \\(cascade/, datum.label) ? -6 : 0" },
    labelLimit: 135,
  };

  async function draw(place) {
    const spec = JSON.parse(place.dataset.spec);
    const room = place.clientWidth;
    const live = document.createElement("div");
    const embed = async () => (await vegaEmbed(live, spec, { actions: false, renderer: "svg" })).view;
    const excess = () => live.querySelector("svg").getAttribute("width") - room;
    let view = await embed();
    if (excess() > 0 && room < 440) {
      const facet = spec.encoding?.facet;
      spec.config = { ...spec.config, axisY: twoLines, legend: { ...spec.config?.legend, columns: 2 } };
      if (spec.encoding?.color?.legend) Object.assign(spec.encoding.color.legend, { columns: 1, orient: "top" });
      for (const { encoding } of spec.layer ?? []) if (encoding?.x?.axis?.labelAngle) encoding.x.axis.labelAngle = -90;
      if (spec.height?.step < 29) spec.height.step = 29;
      if (typeof spec.height === "number" && spec.layer?.[1]?.encoding?.y?.type === "nominal") spec.height *= 1.2;
      if (facet) [facet.columns, spec.height, spec.width] = [1, { step: 29 }, room];
      view.finalize();
      view = await embed();
    }
    if (excess() > 0 && typeof spec.width === "number" && !(spec.encoding?.facet?.columns > 1)) {
      spec.width = Math.max(130, spec.width - excess());
      view.finalize();
      view = await embed();
    }
    // A finger does not hover.
    view.addEventListener("click", (event, item) => view.tooltip()(null, event, item, item?.tooltip));
    place.replaceChildren(live);
    if (excess() > 20 && spec.width?.step) pinLabels(live, view.origin()[0] + 5);
  }

  // A heat map that is wider than the screen scrolls beneath a copy of its rows' labels.
  function pinLabels(live, width) {
    const picture = live.querySelector("svg");
    const pinned = Object.assign(document.createElement("div"), { className: "pinned", ariaHidden: "true" });
    pinned.style.cssText = `width: ${width}px; margin-bottom: -${picture.getAttribute("height")}px`;
    pinned.append(picture.cloneNode(true));
    live.style.width = `${picture.getAttribute("width")}px`;
    live.prepend(pinned);
  }

  for (const place of document.querySelectorAll("[data-spec]")) await draw(place);
})();
