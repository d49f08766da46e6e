// This module reads the service's list of operators, which says what the form offers and which fields it shows.

import { call } from "./api.js";

// The buttons come in this order. An operator that is not listed here comes last, under its route's name.
const LABELS = {
  maxpool: "Max pool",
  minpool: "Min pool",
  avgpool: "Average",
  medianpool: "Median",
  quantilepool: "Quantile",
  modepool: "Mode",
  maxunpool: "Unpool",
  stdpool: "Deviation",
  gaussian: "Gaussian",
  depthwise_conv: "Convolve",
  adaptive_maxpool: "Adaptive max",
  adaptive_avgpool: "Adaptive average",
};
const MADE_BY_THE_PAGE = ["input", "weight", "indices"];

/** Return the operators for which the page can make a request, each as `{family, label, fields}`. */
export async function loadOperators(controlNames, signal) {
  const { operators } = await call("operators", undefined, signal);
  const hasControl = (field) => [...MADE_BY_THE_PAGE, ...controlNames].includes(field);
  const offered = operators
    .filter(({ rank, schema }) => rank === 2 && schema.required.every(hasControl))
    .map(({ name, schema }) => {
      const family = name.replace("2d", "");
      return { family, label: LABELS[family] ?? family, fields: schema.properties };
    });
  const order = [...Object.keys(LABELS), ...offered.map(({ family }) => family)];
  return offered.sort((first, second) => order.indexOf(first.family) - order.indexOf(second.family));
}
