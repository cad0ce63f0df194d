//! From one parsed record to its config.

use serde::Serialize;
use tilesim_isa::Target;
use tilesim_isa::number::Dtype;
use tilesim_isa::spelling::closest;

use super::decode::{decode, unknown};
use super::{Node, ReadError, Record, Value};
use crate::config::mma::{Tcgen05Mma, Wgmma};
use crate::config::{Config, Operation, VERSION};

/// The fields that every operation has. `expect` is for the conformance runner.
const COMMON: [&str; 5] = ["id", "version", "op", "target", "expect"];

type Entries = Vec<(String, Node)>;

pub(super) fn read(node: Node, target: Option<Target>) -> Result<Record, ReadError> {
    let line = node.line;
    let Value::Table(entries) = node.value else {
        return Err(ReadError::new(line, "a config must be an object with an `op`"));
    };
    let is_common = |key: &str| COMMON.iter().any(|name| key.eq_ignore_ascii_case(name));
    let (common, own) = entries.into_iter().partition(|(key, _)| is_common(key));
    let parts = Parts { common, own, line };
    let id = match parts.get("id")? {
        Some(Node { value: Value::Text(id) | Value::Number(id), .. }) => Some(id.clone()),
        Some(other) => decode(other, "id")?,
        None => None,
    };
    match parts.decode(target) {
        Ok((target, operation)) => Ok(Record { line, config: Config { id, target, operation } }),
        Err(error) => Err(ReadError { id, ..error }),
    }
}

struct Parts {
    common: Entries,
    /// The operation's own fields.
    own: Entries,
    line: usize,
}

impl Parts {
    fn get(&self, name: &str) -> Result<Option<&Node>, ReadError> {
        let mut found = self.common.iter().filter(|(key, _)| key.eq_ignore_ascii_case(name));
        match (found.next(), found.next()) {
            (first, None) => Ok(first.map(|(_, node)| node)),
            (_, Some((_, again))) => {
                Err(ReadError::in_field(again.line, name, "it is given twice"))
            }
        }
    }

    fn require(&self, name: &str) -> Result<&Node, ReadError> {
        self.get(name)?.ok_or_else(|| {
            match self.own.iter().find(|(key, _)| closest(key, [name]).is_some()) {
                Some((key, node)) => ReadError::new(node.line, unknown("field", key, &[name])),
                None => ReadError::new(self.line, format!("missing field `{name}`")),
            }
        })
    }

    fn decode(self, target: Option<Target>) -> Result<(Target, Operation), ReadError> {
        if let Some(node) = self.get("version")? {
            let version: u64 = decode(node, "version")?;
            if version != VERSION {
                let advice = if version > VERSION { "; a newer tilesim may read it" } else { "" };
                let cause = format!("this tilesim reads version {VERSION}, not {version}{advice}");
                return Err(ReadError::in_field(node.line, "version", cause));
            }
        }
        let op = self.require("op")?;
        let (name, op_line): (String, _) = (decode(op, "op")?, op.line);
        let target = target.map_or_else(|| decode(self.require("target")?, "target"), Ok)?;
        if name == "tcgen05_mma" {
            self.check_flattened_fields()?;
        }
        let own = &Node { line: self.line, value: Value::Table(self.own) };
        let operation = match &*name {
            "async_copy" => Operation::AsyncCopy(decode(own, "")?),
            "block_spec" => Operation::BlockSpec(decode(own, "")?),
            "splat_store" => Operation::SplatStore(decode(own, "")?),
            "tcgen05_mma" => Operation::Tcgen05Mma(decode(own, "")?),
            "tensor_copy" => Operation::TensorCopy(decode(own, "")?),
            "tmem_ref" => Operation::TmemRef(decode(own, "")?),
            "tpu_pipeline" => Operation::TpuPipeline(decode(own, "")?),
            "wgmma" => Operation::Wgmma(decode(own, "")?),
            _ => {
                let cause = unknown("operation", &name, Operation::NAMES);
                return Err(ReadError::in_field(op_line, "op", cause));
            }
        };
        Ok((target, operation))
    }

    /// Serde neither lists nor places the fields of a flattened struct, so it is read alone first.
    fn check_flattened_fields(&self) -> Result<(), ReadError> {
        let operands = Wgmma::new(0, 0, 0, Dtype::Bool);
        let flattened = field_names(&operands);
        let all = field_names(&Tcgen05Mma { ptx: Some(Default::default()), ..operands.into() });
        let stranger = self.own.iter().find(|(key, _)| !all.contains(&key.to_lowercase()));
        if let Some((key, node)) = stranger {
            let known: Vec<_> = all.iter().map(String::as_str).collect();
            return Err(ReadError::new(node.line, unknown("field", key, &known)));
        }
        let entries = self.own.iter().filter(|(key, _)| flattened.contains(&key.to_lowercase()));
        let node = Node { line: self.line, value: Value::Table(entries.cloned().collect()) };
        decode::<Wgmma>(&node, "").map(drop)
    }
}

fn field_names(example: &impl Serialize) -> Vec<String> {
    match serde_json::to_value(example) {
        Ok(serde_json::Value::Object(fields)) => fields.into_iter().map(|(key, _)| key).collect(),
        _ => unreachable!("an operation is a struct of plain data"),
    }
}
