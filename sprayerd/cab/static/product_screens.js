// The list of products, and the form for one.

import { bindHold, reportErrors } from "./controls.js";
import { $, renderIfChanged, setText } from "./dom.js";
import { bindSubmit, createListButton, fillForm, formatQuantity, joinTexts, requestSlowJson } from "./forms.js";
import { closeScreen, openScreen, registerScreen, screenQuery } from "./screens.js";

export const listProducts = async () => (await requestSlowJson("api/products")).products;

registerScreen("products", {
  async onCatalog() {
    const describeProduct = (product) =>
      joinTexts(product.registration, formatQuantity(product.dose_per_ha, `${product.dose_unit}/ha`), product.selective ? "selective" : "not selective");
    renderIfChanged($("product-list"), await listProducts(), (products) =>
      products.map((product) => createListButton(product.name, describeProduct(product), () => openScreen("product", { id: product.id }))),
    );
  },
});

registerScreen("product", {
  async onOpen({ id }) {
    setText($("product-title"), id ? "Product" : "New product");
    $("delete-product").hidden = !id;
    fillForm($("product-form"), {});
    if (id) fillForm($("product-form"), (await listProducts()).find((product) => product.id === id));
  },
});

bindSubmit($("product-form"), async (values) => {
  const product = await requestSlowJson(screenQuery.id ? `api/products/${screenQuery.id}` : "api/products", { ...values, buffer_m: values.buffer_m ?? 0 });
  closeScreen("products", { product_id: product.id });
});

bindHold($("delete-product"), () => () =>
  reportErrors(async () => {
    await requestSlowJson(`api/products/${screenQuery.id}`, undefined, "DELETE");
    closeScreen("products");
  }),
);
