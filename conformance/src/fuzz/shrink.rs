//! Makes a config smaller for as long as it still fails. It works on any operation's JSON.

use serde::Deserialize;
use serde_json::{Map, Value};
use tilesim_ops::config::Config;

use crate::reference::elements;

/// Bounds the work for one failure.
const MAX_TRIES: usize = 2000;

pub fn shrink(mut config: Config, mut fails: impl FnMut(&Config) -> bool) -> Config {
    let mut tries = 0..MAX_TRIES;
    loop {
        let (mut candidates, bound) = (neighbours(&config), size(&config));
        candidates.retain(|candidate| size(candidate) < bound);
        candidates.sort_by_cached_key(size);
        candidates.dedup();
        match candidates.into_iter().zip(&mut tries).find(|(candidate, _)| fails(candidate)) {
            Some((smaller, _)) => config = smaller,
            None => return config,
        }
    }
}

fn json(config: &Config) -> Value {
    serde_json::to_value(config).expect("a config is plain data")
}

/// Fewer elements come first, and then fewer and smaller settings.
fn size(config: &Config) -> (u64, u128) {
    fn weight(value: &Value) -> u128 {
        match value {
            Value::Null | Value::Bool(false) => 0,
            Value::Bool(true) | Value::String(_) => 1,
            Value::Number(number) => 1 + number.as_i128().map_or(0, i128::unsigned_abs),
            Value::Array(items) => 1 + items.iter().map(weight).sum::<u128>(),
            Value::Object(fields) => fields.values().map(weight).sum(),
        }
    }
    (elements(&config.operation), weight(&json(config)))
}

/// Each change, and for one that breaks a rule also its repair.
fn neighbours(config: &Config) -> Vec<Config> {
    let changed = variations(&json(config)).into_iter();
    let configs = changed.filter_map(|value| Config::deserialize(value).ok());
    configs.flat_map(|config| [config.suggestion(), Some(config)]).flatten().collect()
}

fn variations(value: &Value) -> Vec<Value> {
    match value {
        Value::Bool(true) => vec![false.into()],
        Value::Number(number) => {
            let number = number.as_i64().unwrap_or(i64::MAX);
            let round = [0, 1, 8, 16, 32, 64, 128];
            let near = [number / 2, number / 3, number.saturating_sub(8), number - number.signum()];
            round.into_iter().chain(near).filter(|&it| it != number).map(Value::from).collect()
        }
        Value::Array(items) => {
            let at = |index: usize| {
                let new = variations(&items[index]).into_iter().map(|item| vec![item]);
                new.chain([Vec::new()])
                    .map(move |new| [&items[..index], &new, &items[index + 1..]].concat().into())
            };
            (0..items.len()).flat_map(at).collect()
        }
        Value::Object(fields) => field_variations(fields).into_iter().map(Value::Object).collect(),
        _ => Vec::new(),
    }
}

fn field_variations(fields: &Map<String, Value>) -> Vec<Map<String, Value>> {
    let mut all = Vec::new();
    let mut add = |change: &dyn Fn(&mut Map<String, Value>)| {
        let mut changed = fields.clone();
        change(&mut changed);
        all.push(changed);
    };
    for (name, value) in fields {
        add(&|fields| drop(fields.remove(name)));
        for new in variations(value) {
            add(&|fields| fields[name] = new.clone());
        }
        // Shapes and starts lose an axis together.
        let rank = value.as_array().map_or(0, Vec::len);
        for axis in 0..rank {
            add(&|fields| {
                let lists = fields.values_mut().filter_map(Value::as_array_mut);
                lists.filter(|list| list.len() == rank).for_each(|list| drop(list.remove(axis)));
            });
        }
    }
    all
}
