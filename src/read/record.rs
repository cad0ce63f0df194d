//! From one parsed record to its config.

use serde::Serialize;
use serde::de::Error as _;
use tilesim_isa::Target;
use tilesim_isa::config::mma::{Tcgen05Mma, Wgmma};
use tilesim_isa::config::{Config, Operation};
use tilesim_isa::number::Dtype;
use tilesim_isa::spelling::closest;

use super::decode::{Error, Field, check_keys};
use super::{Node, ReadError, Record, Value};

/// The newest version of the format.
pub(crate) const VERSION: u64 = 1;

/// The fields that every operation has. `expect` is for the conformance runner.
const COMMON: [&str; 5] = ["id", "version", "op", "target", "expect"];

type Entries = Vec<(String, Node)>;

pub(super) fn read(node: Node, target: Option<Target>) -> Result<Record, ReadError> {
    let line = node.line;
    let Value::Table(entries) = node.value else {
        return Err(ReadError::new(line, "a config must be an object with an `op`"));
    };
    let (common, own): (Entries, Entries) =
        entries.into_iter().partition(|(key, _)| COMMON.contains(&&*key.to_lowercase()));
    let parts = Parts { common, own, line };
    let id = parts.id().map_err(|error| error.into_read_error(line))?;
    match parts.decode(target) {
        Ok((target, operation)) => Ok(Record { line, config: Config { id, target, operation } }),
        Err(error) => Err(ReadError { id, ..error.into_read_error(line) }),
    }
}

struct Parts {
    common: Entries,
    /// The operation's own fields.
    own: Entries,
    line: usize,
}

impl Parts {
    fn get(&self, name: &'static str) -> Result<Option<Field<'_>>, Error> {
        let found = self.common.iter().filter(|(key, _)| key.eq_ignore_ascii_case(name));
        let mut fields = found.map(|(_, node)| Field { node, path: name.to_owned() });
        match (fields.next(), fields.next()) {
            (first, None) => Ok(first),
            (_, Some(second)) => Err(Error::custom("it is given twice").at(&second)),
        }
    }

    fn require(&self, name: &'static str) -> Result<Field<'_>, Error> {
        self.get(name)?.ok_or_else(|| {
            match self.own.iter().find(|(key, _)| closest(key, [name]).is_some()) {
                Some(misspelt) => unknown_field(misspelt, &[name]),
                None => Error::missing_field(name),
            }
        })
    }

    fn id(&self) -> Result<Option<String>, Error> {
        let Some(field) = self.get("id")? else { return Ok(None) };
        match &field.node.value {
            Value::Text(id) | Value::Number(id) => Ok(Some(id.clone())),
            _ => field.decode(),
        }
    }

    fn decode(self, target: Option<Target>) -> Result<(Target, Operation), Error> {
        if let Some(field) = self.get("version")? {
            let version: u64 = field.clone().decode()?;
            if version != VERSION {
                let advice = if version > VERSION { "; a newer tilesim may read it" } else { "" };
                let cause = format!("this tilesim reads version {VERSION}, not {version}{advice}");
                return Err(Error::custom(cause).at(&field));
            }
        }
        let op = self.require("op")?;
        let name: String = op.clone().decode()?;
        let target = target.map_or_else(|| self.require("target")?.decode(), Ok)?;
        let own = Node { line: self.line, value: Value::Table(self.own.clone()) };
        let fields = Field { node: &own, path: String::new() };
        let operation = match &*name {
            "async_copy" => Operation::AsyncCopy(fields.decode()?),
            "block_spec" => Operation::BlockSpec(fields.decode()?),
            "splat_store" => Operation::SplatStore(fields.decode()?),
            "tcgen05_mma" => Operation::Tcgen05Mma(self.tcgen05_mma(fields)?),
            "tmem_ref" => Operation::TmemRef(fields.decode()?),
            "tpu_pipeline" => Operation::TpuPipeline(fields.decode()?),
            "wgmma" => Operation::Wgmma(fields.decode()?),
            _ => return Err(Error::unknown("operation", &name, Operation::NAMES).at(&op)),
        };
        Ok((target, operation))
    }

    /// Serde neither lists nor places the fields of a flattened struct, so it is read alone first.
    fn tcgen05_mma(&self, fields: Field) -> Result<Tcgen05Mma, Error> {
        let operands = Wgmma::new(0, 0, 0, Dtype::Bool);
        let (flattened, all) = (field_names(&operands), field_names(&Tcgen05Mma::from(operands)));
        check_keys(&fields, &all.iter().map(String::as_str).collect::<Vec<_>>())?;
        let entries = self.own.iter().filter(|(key, _)| flattened.contains(&key.to_lowercase()));
        let node = Node { line: self.line, value: Value::Table(entries.cloned().collect()) };
        Field { node: &node, path: String::new() }.decode::<Wgmma>()?;
        fields.decode()
    }
}

fn unknown_field((key, node): &(String, Node), known: &[&str]) -> Error {
    Error::unknown("field", key, known).at(&Field { node, path: String::new() })
}

fn field_names(example: &impl Serialize) -> Vec<String> {
    match serde_json::to_value(example) {
        Ok(serde_json::Value::Object(fields)) => fields.into_iter().map(|(key, _)| key).collect(),
        _ => unreachable!("an operation is a struct of plain data"),
    }
}
