// Writes consent strings made by the IAB's own encoders, each with what their decoders read from it, as JSON Lines.
//
//   npm install --no-save @iabgpp/cmpapi@3.2.0 @iabtechlabtcf/core@1.5.22
//   node strings.mjs 100 > strings.jsonl
//
// To check a larger set, name its file in SEGMENTD_IAB_STRINGS and run `cargo test --test it bid_time::iab`.

import { GppModel, Sections } from "@iabgpp/cmpapi";
import { GVL, PurposeRestriction, TCModel, TCString } from "@iabtechlabtcf/core";

const PURPOSES = [1, 3, 4];
const REQUIRE_CONSENT = 1;
const US_SECTIONS = [...Sections.SECTION_ID_NAME_MAP].filter(([id]) => id >= 6);

let seed = 1;
function below(count) {
  seed = (seed * 48271) % 2147483647;
  return seed % count;
}
const pick = (items) => items[below(items.length)];
const upTo = (count) => Array.from({ length: count }, (_, at) => at + 1);

/** Any value of the same kind. Fields that the reader steps over are varied too, so that a wrong offset shows. */
function varied(value) {
  if (Array.isArray(value)) return value.map(varied);
  return { boolean: () => below(4) > 0, number: () => pick([0, 1, 2, 2]), string: () => pick(["Y", "N", "-"]) }[
    typeof value
  ]();
}

function addUsSection(model, name) {
  model.setFieldValue(name, ...(name === "uspv1" ? ["Notice", "Y"] : ["MspaCoveredTransaction", pick([1, 2])]));
  for (const [field, value] of Object.entries(model.getSection(name))) {
    if (!/Version|SegmentType|MspaCovered/.test(field)) model.setFieldValue(name, field, varied(value));
  }
}

/** Few vendors are written as ranges, and many as a bit each. */
function vendors(most) {
  const [oneIn, first] = [pick([1, 2, 40]), below(most)];
  return upTo(most).filter((vendor) => (oneIn === 1 ? vendor > first / 2 : below(oneIn) === 0));
}

function addEuSection(model, most) {
  const set = (field, value) => model.setFieldValue("tcfeuv2", field, value);
  set("CmpId", 2 + below(400));
  set("IsServiceSpecific", true);
  set("SpecialFeatureOptins", upTo(12).map(() => below(2) > 0));
  set("PurposeConsents", upTo(24).map(() => below(8) > 0));
  ["VendorConsents", "VendorLegitimateInterests", "VendorsDisclosed"].forEach((field) => set(field, vendors(most)));
}

function gppString(nth) {
  const [model, most] = [new GppModel(), pick([12, 100, 300])];
  const [vendor, own] = [1 + below(most), US_SECTIONS[nth % US_SECTIONS.length]];
  const sections = US_SECTIONS.filter((section) => section === own || below(16) === 0);
  sections.forEach(([, name]) => addUsSection(model, name));
  if (below(8) === 0) model.setFieldValue("tcfcav1", "CmpId", 5);
  if (below(4) === 0) addEuSection(model, most);

  const text = model.encode();
  const decoded = new GppModel(text);
  const us = sections.map(([id, name]) => {
    const fields = decoded.getSection(name);
    const sale = fields.SaleOptOut === 1 || fields.OptOutSale === "Y";
    return [id, [sale, fields.SharingOptOut === 1, fields.TargetedAdvertisingOptOut === 1, fields.Gpc === true]];
  });
  const eu = decoded.getSection("tcfeuv2");
  const consent = eu && [
    eu.VendorConsents.includes(vendor) && PURPOSES.every((purpose) => eu.PurposeConsents[purpose - 1]),
    false,
    eu.SpecialFeatureOptins[0],
  ];
  return { text, sections: decoded.getSectionIds(), us: Object.fromEntries(us), vendor, consent };
}

/** The encoder leaves out what a vendor has not declared, so every vendor declares everything. */
function vendorList(most) {
  const named = (ids, more = {}) => Object.fromEntries(ids.map((id) => [id, { id, name: "", ...more }]));
  const none = { specialPurposes: [], features: [], specialFeatures: [1] };
  return new GVL({
    gvlSpecificationVersion: 2,
    vendorListVersion: 1,
    tcfPolicyVersion: 5,
    lastUpdated: "2027-01-01T00:00:00Z",
    purposes: named(upTo(11)),
    specialPurposes: {},
    features: {},
    specialFeatures: named([1, 2]),
    stacks: {},
    vendors: named(upTo(most), { ...none, purposes: [1, 2, 3], legIntPurposes: [4, 7], flexiblePurposes: upTo(11) }),
  });
}

function tcString() {
  const most = pick([12, 100, 300]);
  const [model, vendor] = [new TCModel(vendorList(most)), 1 + below(most)];
  Object.assign(model, { cmpId: 2 + below(400), isServiceSpecific: true });
  model.specialFeatureOptins.set(upTo(2).filter(() => below(2)));
  model.purposeConsents.set(upTo(11).filter(() => below(10)));
  model.vendorConsents.set(vendors(most));
  model.vendorLegitimateInterests.set(vendors(most));
  model.vendorsDisclosed.set(upTo(most));
  for (let count = below(4); count > 0; count--) {
    const [restriction, first] = [new PurposeRestriction(1 + below(5), below(3)), Math.max(1, vendor - below(3))];
    upTo(below(4)).forEach((step) => model.publisherRestrictions.add(first + step - 1, restriction));
  }

  const text = TCString.encode(model);
  const decoded = TCString.decode(text);
  const bars = ({ purposeId, restrictionType }) => PURPOSES.includes(purposeId) && restrictionType !== REQUIRE_CONSENT;
  const consent = [
    decoded.vendorConsents.has(vendor) && PURPOSES.every((purpose) => decoded.purposeConsents.has(purpose)),
    decoded.publisherRestrictions.getRestrictions(vendor).some(bars),
    decoded.specialFeatureOptins.has(1),
  ];
  return { text, sections: [2], us: {}, vendor, consent };
}

for (let nth = 0; nth < Number(process.argv[2]); nth++) {
  console.log(JSON.stringify(nth % 4 === 3 ? tcString() : gppString(nth - (nth >> 2))));
}
