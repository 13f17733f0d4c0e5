import pytest

from orts_worker.messages.demand import Demand
from orts_worker.messages.formats import preset_that_reads
from tests.messages.formats import vendors
from tests.messages.formats.support import (
    CONVERSION,
    COUNTS,
    EXPOSURE,
    LINK,
    NOW,
    THEN,
    WHEN,
    as_bytes,
    by_row,
    cause,
    check,
    converted,
    decode,
    decoder,
    exposed,
    linked,
    logged_in,
    outcome,
)
from tests.messages.formats.vendors import CAPTURED, FLAG_CALLED, TRACKED, VIEWED, binary, structured

SEGMENT, POSTHOG, AMPLITUDE, CLOUDEVENTS = map(decoder, ("segment", "posthog", "amplitude", "cloudevents"))
PURCHASE = converted(value=24.5, id="m")


@pytest.mark.parametrize("name", ["segment", "rudderstack"])
def test_segment_events(name):
    ids = {"anonymousId": "u", "userId": "v", "originalTimestamp": WHEN}
    cases = [
        (VIEWED, [exposed()]),
        (VIEWED | {"properties": {"experimentId": "button", "variationId": 0}}, [exposed(arm="0")]),
        (VIEWED | {"properties": {"experiment_name": "button", "variation_name": "green"}}, [exposed()]),
        (VIEWED | {"properties": VIEWED["properties"] | {"isInCampaignHoldback": True}}, []),
        (VIEWED | ids, [exposed(account="v"), logged_in("u", "v")]),
        (TRACKED, [PURCHASE]),
        (TRACKED | {"anonymousId": "", "userId": "u", "properties": {"total": "24.50"}}, [PURCHASE]),
        (TRACKED | {"properties": []}, [converted(id="m")]),
        (TRACKED | {"properties": {"revenue": 0, "value": 5}}, [converted(id="m")]),
        ({"type": "identify", **ids}, [logged_in("u", "v")]),
        ({"type": "page", "properties": "odd", **ids}, [logged_in("u", "v")]),
        ({"type": "alias", "previousId": "old", "userId": "v", "timestamp": WHEN}, [linked("old", "v")]),
        ({"type": "identify", "userId": "v"}, []),
        ({"type": "page", **ids, "timestamp": "soon", "event": [1]}, []),
        ({"something": "else"}, []),
    ]
    check(decoder(name), cases)


def test_a_cause_says_where_the_field_was_looked_for():
    assert (
        cause(VIEWED | {"anonymousId": None}, SEGMENT) == "the field unit (anonymousId or userId) is missing"
    )


def test_a_rejected_event_gives_no_link():
    assert "arm" in cause(VIEWED | {"userId": "v", "properties": {"experiment_id": "button"}}, SEGMENT)


def test_only_a_declared_goal_is_rejected_for_an_odd_field():
    odd = TRACKED | {"userId": "v", "properties": {"value": "blue"}}
    assert "wrong type" in cause(odd, SEGMENT, demand=Demand({"purchase"}, valued={"purchase"}))
    sound = outcome(odd | {"properties": {}}, SEGMENT, demand=Demand({"signup"}))
    assert outcome(odd, SEGMENT, demand=Demand({"signup"})) == sound
    assert outcome(odd | {"timestamp": "soon"}, SEGMENT, demand=Demand({"signup"})) == []
    assert outcome(TRACKED, SEGMENT, demand=Demand({"purchase"})) == [PURCHASE]
    assert "wrong type" in cause(CONVERSION | {"value": "blue"}, demand=Demand({"signup"}))


@pytest.mark.parametrize("lying", [dict, vendors.on_capture_topic, vendors.on_clickhouse_topic])
def test_posthog_events(lying):
    def event(name, **properties):
        return FLAG_CALLED | {"event": name, "properties": {"$feature_flag": "button"} | properties}

    def called(response, **details):
        details["response"] = response
        return event("$feature_flag_called", **{f"$feature_flag_{key}": x for key, x in details.items()})

    by_rule = {"$feature_flag_response": True, "$feature_flag_variant_key": "green"}
    cases = [
        (FLAG_CALLED, [exposed()]),
        (FLAG_CALLED | {"event": "$experiment_exposure"}, [exposed()]),
        (event("$experiment_exposure", **by_rule), [exposed()]),
        (event("$feature_flag_called", **{"$feature_flag_response": False}), []),
        (event("$feature_flag_called"), []),
        (called("control", config_version=2, reason_code="holdout"), []),
        (called("control", config_version="2", reason_code="rollout_miss"), []),
        (called("on", config_version=2, variant_key="green"), [exposed()]),
        (called("on", config_version=2, variant="green"), [exposed()]),
        (called("holdout-31"), []),
        (called("holdout-page"), [exposed(arm="holdout-page")]),
        (called("green", original_response=False), []),
        (CAPTURED, [PURCHASE]),
        (event("$identify", **{"$anon_distinct_id": "v"}), [logged_in("v", "u")]),
        (event("$identify"), []),
        (event("$create_alias", alias="v"), [linked("u", "v")]),
    ]
    check(POSTHOG, [(lying(record), expected) for record, expected in cases])


def test_broken_json_in_an_envelope_is_rejected():
    for data, words in (('{"event":', "inside data, the record is not JSON"), ('{"a":' * 100_000, "nested")):
        assert words in cause(vendors.on_capture_topic(FLAG_CALLED) | {"data": data}, POSTHOG)
    assert "inside properties" in cause(FLAG_CALLED | {"properties": '{"$feature_flag": "but'}, POSTHOG)


def test_broken_properties_lose_only_a_conversion_that_needs_them():
    record = {"event": "purchase", "distinct_id": "u", "timestamp": WHEN, "properties": '{"revenue": 3, "x'}
    goals = {"purchase"}
    check(POSTHOG, [(record, [converted()])], demand=Demand(goals, counted=goals))
    narrowed = Demand(goals, counted=goals, narrowed={"purchase": {"big": {"properties.revenue": ">1"}}})
    for demand in (None, Demand(goals, valued=goals), narrowed):
        assert "inside properties" in cause(record, POSTHOG, demand=demand)
    assert "unit" in cause(record | {"distinct_id": None}, POSTHOG, demand=Demand(goals, counted=goals))


def test_broken_properties_do_not_slip_past_an_exclusion(tmp_path):
    (mapping := tmp_path / "staff.yaml").write_text("extends: posthog\nexclude: {properties.staff: true}\n")
    record = {"event": "purchase", "distinct_id": "u", "properties": '{"staff": true, "x'}
    demand = Demand({"purchase"}, counted={"purchase"})
    assert "inside properties" in cause(record, decoder(mapping), demand=demand)


def test_amplitude_events():
    exported = {
        "event_type": "[Experiment] Exposure",
        "user_id": "u",
        "event_time": "2027-01-04 10:02:11.000000",
        "event_properties": {"[Experiment] Flag Key": "button", "[Experiment] Variant": "green"},
    }
    cases = [
        (vendors.AMPLITUDE_EXPOSURE, [exposed()]),
        (exported, [exposed()]),
        (exported | {"event_type": "[Experiment] Impression"}, [exposed()]),
        (vendors.AMPLITUDE_EXPOSURE | {"event_type": "$impression"}, [exposed()]),
        (exported | {"event_properties": exported["event_properties"] | {"metadata": {"default": True}}}, []),
        (vendors.AMPLITUDE_EXPOSURE | {"event_properties": {"flag_key": "button"}}, []),
        (
            vendors.AMPLITUDE_PURCHASE | {"user_id": "v"},
            [converted(value=24.5, id="m", account="v"), logged_in("u", "v")],
        ),
    ]
    check(AMPLITUDE, cases)


def test_amplitude_revenue_is_price_times_quantity():
    bought = vendors.AMPLITUDE_PURCHASE | {"revenue": None}
    worth_24_5 = [
        {"price": 12.25, "quantity": 2, "revenue": 1},
        {"price": "24.5"},
        {"price": 0, "revenue": 0, "event_properties": {"$price": 12.25, "$quantity": 2, "$revenue": 0.0}},
        {"event_properties": {"$price": 24.5, "$quantity": 0}},
        {"price": 1, "revenue": 24.5},
        {"event_properties": {"$price": "12.25", "$quantity": 2}},
        {"event_properties": {"$price": 24.5}},
        {"event_properties": {"$price": 1, "$quantity": 1, "$revenue": 24.5}},
    ]
    check(AMPLITUDE, [(bought | fields, [PURCHASE]) for fields in worth_24_5])
    for odd in ("two", True, [2], 10**400, -1):
        assert "price * quantity" in cause(bought | {"price": 3, "quantity": odd}, AMPLITUDE)


@pytest.mark.parametrize("message", [EXPOSURE, CONVERSION | {"id": "order-1"}, LINK, COUNTS])
def test_a_cloudevent_in_either_mode_is_the_native_message(message):
    envelope = structured(message)
    body, headers = binary(envelope)
    whole = envelope | {"type": "com.example.event", "time": "2027-01-04T10:05:00Z", "data": message}
    versioned = envelope | {"type": envelope["type"] + ".v2"}
    events = decode([envelope, body, whole, versioned], CLOUDEVENTS, headers=[(), headers, (), ()])
    assert list(by_row(events).values()) == [outcome(message)] * 4


def test_a_cloudevents_id_is_its_own_only_within_its_source():
    envelope = structured(CONVERSION)
    body, headers = binary(envelope)
    events = decode([envelope, body, envelope | {"source": "/app"}], CLOUDEVENTS, headers=[(), headers, ()])
    first, same, other = events.conversions["id"]
    assert first == same != other


def test_a_cloudevents_own_type_outranks_one_in_its_data():
    envelope = structured(CONVERSION | {"id": "m"})
    for kind in ("exposure", "link", "counts", "gift"):
        typed = envelope | {"data": envelope["data"] | {"type": kind}}
        body, headers = binary(typed)
        events = decode([typed, body], CLOUDEVENTS, headers=[(), headers])
        assert list(by_row(events).values()) == [[converted(id="m")]] * 2


def test_other_cloudevents_need_not_be_json():
    assert outcome(b"<order/>", CLOUDEVENTS, headers=[[("ce_type", b"com.example.order")]]) == []
    assert "not JSON" in cause(b"<order/>", CLOUDEVENTS, headers=[[("ce_type", b"com.example.exposure")]])
    assert "not JSON" in cause(b"<order/>", CLOUDEVENTS, headers=[[("trace", None)]])


def test_only_a_format_that_reads_headers_asks_for_them():
    assert CLOUDEVENTS.needs_headers
    assert not SEGMENT.needs_headers


def test_a_long_run_gives_what_its_records_give_alone():
    kinds = [binary(structured(message)) for message in (EXPOSURE, CONVERSION, LINK, COUNTS)]
    kinds += [(b"{", ()), (EXPOSURE | {"arm": "blue"}, ()), (EXPOSURE | {"arm": "red", "unit": ""}, ())]
    alone = [outcome(body, CLOUDEVENTS, headers=[headers]) for body, headers in kinds]
    bodies, headers = zip(*kinds * 1_700, strict=True)
    events = decode(bodies, CLOUDEVENTS, headers=headers)
    assert by_row(events) == dict(enumerate(alone * 1_700))
    assert events.exposure_labels == [("button", "green"), ("button", "blue")]


@pytest.mark.parametrize(
    ("name", "order", "goal", "properties", "own_id"),
    [
        ("segment", TRACKED, "event", "properties", "messageId"),
        ("posthog", CAPTURED, "event", "properties", "uuid"),
        ("amplitude", vendors.AMPLITUDE_PURCHASE, "event_type", "event_properties", "insert_id"),
    ],
)
def test_an_order_counts_once_but_each_line_and_each_refund_counts(name, order, goal, properties, own_id):
    def distinct(event, *details):
        run = [order | {goal: event, properties: each, own_id: f"m{n}"} for n, each in enumerate(details)]
        return len(set(decode(run, decoder(name)).conversions["id"].tolist()))

    assert distinct("Order Completed", {"order_id": 7}, {"order_id": "7"}, {"orderId": 7}) == 1
    assert distinct("Order Completed", {"order_id": 7}, {"order_id": 8}, {}, {}) == 4
    assert distinct("Order Completed", {"order_id": "undefined"}, {"order_id": "undefined"}) == 2
    assert distinct("Product Bought", *({"order_id": 7, "sku": sku} for sku in "aab")) == 2
    assert distinct("Order Refunded", {"order_id": 7}, {"order_id": 7}) == 2


def test_revenue_with_a_currency_sign_still_converts():
    order = TRACKED | {"properties": {"revenue": "$19.99"}}
    assert outcome(order, SEGMENT, demand=Demand({"purchase"})) == [converted(id="m")]


def test_debezium_changes():
    row = CONVERSION | {"id": "m", "value": "24.50"}
    timeless = {key: value for key, value in EXPOSURE.items() if key != "time"}
    cases = [
        (vendors.changed_row(EXPOSURE | {"time": THEN}, "r"), [exposed()]),
        (vendors.changed_row(timeless), [exposed()]),
        (vendors.changed_row(row), [PURCHASE]),
        (vendors.changed_row(row, "u", before=row)["payload"], [PURCHASE]),
        ({"schema": {}, "payload": row}, [PURCHASE]),
        (vendors.changed_row(None, "d", before=row | {"value": "CZI="}), []),
        (row | {"__deleted": "true"}, []),
        (None, []),
    ]
    check(decoder("debezium"), cases)
    keyless = [vendors.changed_row(CONVERSION | {"value": 1}, op) for op in "cu"]
    created, updated = decode(keyless, decoder("debezium")).conversions["id"]
    assert created == updated != 0


@pytest.mark.parametrize("value", ["CZI=", "AYag", "Cg==", {"scale": 2, "value": "CZI="}])
def test_debeziums_default_decimals_name_the_mode_that_is_needed(value):
    change, using = vendors.changed_row(CONVERSION | {"id": "m", "value": value}), decoder("debezium")
    assert "decimal.handling.mode=string" in cause(change, using)
    assert outcome(change, using, demand=Demand({"purchase"})) == [converted(id="m")]


def test_snowplow_events():
    page, shop = vendors.SNOWPLOW_PAGE, "com_snowplowanalytics_snowplow_ecommerce"
    structured_event = page | {"event_name": "event", "se_label": "button", "se_property": "green"}
    order = {
        "event_name": "snowplow_ecommerce_action",
        f"unstruct_event_{shop}_snowplow_ecommerce_action_1": {"type": "transaction"},
        f"contexts_{shop}_transaction_1": [{"transaction_id": "o", "revenue": 24.5}],
    }
    on_phone = {"contexts_com_snowplowanalytics_snowplow_client_session_1": [{"userId": "p"}]}
    as_loaded = {key: [{"user_id": "p"}] for key in on_phone}
    cases = [
        (vendors.SNOWPLOW_VIEWED | {"user_id": "v"}, [exposed(account="v"), logged_in("u", "v")]),
        (vendors.SNOWPLOW_VIEWED | on_phone | {"domain_userid": None}, [exposed(unit="p")]),
        (vendors.SNOWPLOW_VIEWED | as_loaded | {"domain_userid": None}, [exposed(unit="p")]),
        (structured_event | {"se_action": "Experiment Viewed"}, [exposed()]),
        (structured_event | {"se_action": "purchase", "se_value": "24.5"}, [PURCHASE]),
        (page | order, [converted("transaction", value=24.5, id="o")]),
        (page, [converted("page_view", id="m")]),
    ]
    check(decoder("snowplow"), cases)


def test_launchdarkly_events():
    seen = vendors.EVALUATED
    both = {"kind": "multi", "user": {"key": "v"}, "device": {"key": "u"}}
    cases = [
        (seen, [exposed()]),
        (seen | {"context": None, "contextKeys": {"user": "u"}, "value": False}, [exposed(arm="false")]),
        (seen | {"context": None, "userKey": "u", "value": {"colour": "green"}}, [exposed(arm="1")]),
        (seen | {"context": both}, [exposed(account="v"), logged_in("u", "v")]),
        (seen | {"reason": {"kind": "TARGET_MATCH"}}, []),
        (seen | {"reason": None}, []),
        (seen | {"kind": "debug"}, []),
        (seen | {"kind": "custom", "key": "purchase", "metricValue": 24.5}, [converted(value=24.5)]),
        (seen | {"kind": "alias", "key": "v", "previousKey": "u"}, [linked("u", "v")]),
    ]
    check(decoder("launchdarkly"), cases + [({"version": 2, "event": event}, own) for event, own in cases])


def test_statsig_events():
    def logged(kind, **metadata):
        return vendors.STATSIG_EXPOSURE | {"eventName": f"statsig::{kind}", "metadata": metadata}

    outside = ["prestart", "layerAssignment", "launchedGroup", "5kq:userID:id_override"]
    signed_in = {"user": {"userID": "v", "customIDs": {"stableID": "u"}}}
    cases = [
        (vendors.STATSIG_EXPOSURE, [exposed()]),
        (vendors.STATSIG_EXPOSURE | signed_in, [exposed(account="v"), logged_in("u", "v")]),
        (logged("config_exposure", config="button", ruleID="5kq"), [exposed(arm="5kq")]),
        (logged("layer_exposure", config="l", allocatedExperiment="button", ruleID="r"), [exposed(arm="r")]),
        (logged("layer_exposure", config="l", allocatedExperiment="", ruleID="r"), []),
        (logged("experiment_exposure", config="button", ruleID="a-holdouts-rule"), []),
        *[(logged("config_exposure", config="button", ruleID=rule), []) for rule in outside],
        (logged("gate_exposure", gate="button", ruleID="5kq"), []),
        (vendors.STATSIG_EXPOSURE | {"eventName": "purchase", "value": "24.5", "timeUUID": "m"}, [PURCHASE]),
    ]
    check(decoder("statsig"), cases)


def test_unleash_impressions():
    seen = vendors.IMPRESSION
    from_python = {"event_type": "variant", "feature_name": "button", "variant": "green"}
    cases = [
        (seen, [exposed()]),
        (from_python | {"context": {"userId": "u", "currentTime": WHEN}}, [exposed()]),
        (seen | {"variant": "disabled"}, []),
        (seen | {"enabled": False}, []),
        (seen | {"eventType": "isEnabled"}, []),
    ]
    check(decoder("unleash"), cases)


def test_growthbook_events():
    def tracked(name, **properties):
        return vendors.GROWTHBOOK_VIEWED | {"event_name": name, "properties_json": properties}

    from_python = {"experiment_id": "button", "variation_id": 1, "variation_key": "green"}
    cases = [
        (vendors.GROWTHBOOK_VIEWED, [exposed()]),
        (tracked("$$experiment_viewed", **from_python, hash_used=True), [exposed()]),
        (tracked("$$experiment_viewed", **from_python, hash_used=False), []),
        (tracked("Feature Evaluated", value="green"), []),
        (tracked("$$feature_evaluated"), []),
        (tracked("purchase", revenue=24.5, order_id="m"), [PURCHASE]),
    ]
    check(decoder("growthbook"), cases)


@pytest.mark.parametrize("name", vendors.SAMPLES)
def test_the_preset_that_reads_some_records_is_named(name):
    values = [b"{", None, *map(as_bytes, vendors.SAMPLES[name])]
    assert preset_that_reads(values, NOW) == name.replace("rudderstack", "segment")


def test_no_preset_is_named_for_foreign_records():
    assert preset_that_reads([b"<order/>", b'{"type": "heartbeat"}'], NOW) is None
