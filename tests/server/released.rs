//! The routes and the metrics that have been released are still served. Flags have a unit test.

use std::collections::BTreeSet;

use serde_json::json;

use crate::harness::{SMALL, Server, eventually, tiny_v4, weir};

fn released(file: &str) -> String {
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/data/released");
    std::fs::read_to_string(format!("{folder}/{file}")).unwrap()
}

/// `METHOD PATH`. A unit test holds the document to the table of routes.
fn routes(server: &Server) -> BTreeSet<String> {
    let document = server.get("/openapi.json").1;
    let paths = document["paths"].as_object().unwrap().iter();
    let routes = paths.flat_map(|(path, item)| {
        let methods = item.as_object().unwrap().keys().filter(|&key| key != "parameters");
        methods.map(move |method| format!("{} {path}", method.to_uppercase()))
    });
    routes.collect()
}

/// `NAME TYPE LABELS`, without the labels that every series has.
fn metrics(server: &Server) -> BTreeSet<String> {
    let page = server.get("/metrics").1;
    let page = page.as_str().unwrap();
    let kinds = page.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split_once(' '));
    let described = kinds.filter_map(|(name, kind)| {
        let sample = format!("{name}{}{{", if kind == "histogram" { "_sum" } else { "" });
        let labels = page.lines().find_map(|line| line.strip_prefix(&sample))?.split(',');
        let mut labels: BTreeSet<_> = labels.filter_map(|l| Some(l.split_once('=')?.0)).collect();
        for common in ["model_name", "engine_type", "tp_rank", "pp_rank", "moe_ep_rank"] {
            assert!(labels.remove(common), "{name} lacks {common}");
        }
        Some([name, kind].into_iter().chain(labels).collect::<Vec<_>>().join(" "))
    });
    described.collect()
}

#[track_caller]
fn assert_released<'a>(file: &str, lines: impl Iterator<Item = &'a str>, now: &BTreeSet<String>) {
    let released: BTreeSet<_> = lines.map(String::from).collect();
    let listed = |from: &BTreeSet<String>, without| {
        Vec::from_iter(from.difference(without).cloned()).join("\n")
    };
    let (gone, new) = (listed(&released, now), listed(now, &released));
    assert!(gone.is_empty(), "these were released, and must keep working:\n{gone}");
    assert!(new.is_empty(), "add these to tests/data/released/{file}:\n{new}");
}

#[test]
fn released_routes_and_metrics_are_served_and_all_that_are_served_are_listed() {
    let mut up = weir();
    let up = Server::spawn(up.args(["up", "--model-path"]).arg(tiny_v4()).args(SMALL)).ready();
    up.ok("/generate", &json!({"text": "Hello", "sampling_params": {"max_new_tokens": 1}}));
    let served = eventually("both workers' series are there", || {
        let served = metrics(&up);
        served.iter().any(|line| line.starts_with("weir_step_seconds")).then_some(served)
    });
    // Only a GPU has these. `tests/clients/test_doctor.py` looks for them.
    let metrics = released("metrics.txt");
    let without_cards = metrics.lines().filter(|line| !line.ends_with(" pci uuid"));
    assert_released("metrics.txt", without_cards, &served);
    assert_released("routes.txt", released("routes.txt").lines(), &routes(&up));
}
