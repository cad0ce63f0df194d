//! The `nvvm` dialect and NVVM intrinsics, each spelt as the PTX that LLVM would print for it.

use tilesim_isa::feature::Feature;
use tilesim_isa::gpu::mbarrier::{Mbarrier, MbarrierOp};
use tilesim_isa::gpu::{Address, Op, Space};

use super::memory::Pointer;
use super::{
    Lowered, Lowering, Refusal, Scalar, attribute, exactly, flag, invalid, operands, segments,
    unknown, unsupported,
};
use crate::gpu::ptx::Argument;
use crate::mlir::{Attribute, Operation, Type, Value};

/// The text of one instruction, whose `$0`, `$1`, … are an operation's results and then its operands.
struct Spelling<'m, 't> {
    op: &'m Operation<'t>,
    results: usize,
    /// The state space modifier of the first operand.
    space: &'static str,
}

impl Lowering<'_, '_> {
    pub(super) fn nvvm(&mut self, name: &str, op: &Operation) -> Lowered<Vec<Scalar>> {
        let chip = self.builder.chip;
        if let Some(feature) = required_by(name, op).filter(|&it| !chip.features.has(it)) {
            return Err(Refusal::Lacks(feature));
        }
        if name == "mbarrier.try_wait.parity" {
            let &[mbarrier, phase, _ticks] = operands(op)?;
            let Pointer { space, address: Scalar { reg, origin, .. } } = self.pointer(mbarrier)?;
            let (address, wait) = (
                Address::new(space, reg, origin),
                MbarrierOp::Wait { phase: self.scalar(phase)?.reg },
            );
            self.builder.emit(Op::Mbarrier(Box::new(Mbarrier::new(address, wait))));
            return Ok(Vec::new());
        }
        let text = self.spelling(op)?.of(name)?;
        self.assemble_operation(op, &text)
    }

    pub(super) fn intrinsic(&mut self, op: &Operation) -> Lowered<Vec<Scalar>> {
        let name = attribute(op, "intrin", Attribute::string)?;
        let text = match name.strip_prefix("llvm.nvvm.tcgen05.commit.") {
            Some("cg1" | "shared.cg1" | "mc.cg1" | "mc.shared.cg1") => self.spelling(op)?.commit(1),
            Some("cg2" | "shared.cg2" | "mc.cg2" | "mc.shared.cg2") => self.spelling(op)?.commit(2),
            _ => return unsupported(format!("the intrinsic `{name}`")),
        };
        self.assemble_operation(op, &text)
    }

    fn spelling<'m, 't>(&self, op: &'m Operation<'t>) -> Lowered<Spelling<'m, 't>> {
        let is_shared = |&value: &Value| {
            self.pointer(value).is_ok_and(|pointer| pointer.space == Space::Shared)
        };
        // Mosaic gives a peer's memory the same types as the block's own.
        let space =
            if op.operands.first().is_some_and(is_shared) { ".shared::cluster" } else { "" };
        Ok(Spelling { op, results: self.result_widths(op)?.len(), space })
    }

    fn assemble_operation(&mut self, op: &Operation, text: &str) -> Lowered<Vec<Scalar>> {
        if let Some(&vector) = op
            .operands
            .iter()
            .find(|&&value| matches!(self.module.type_of(value), Type::Vector(..)))
        {
            return unsupported(format!(
                "the operation `{}` on a {}",
                op.name,
                self.module.type_of(vector)
            ));
        }
        let outputs = self.result_widths(op)?.into_iter().map(|bits| Argument::Output { bits });
        let arguments: Vec<_> =
            outputs.chain(self.scalars(&op.operands)?.into_iter().map(Argument::Input)).collect();
        self.assemble(&format!("{text};"), &arguments)
    }
}

/// What LLVM needs to select an instruction for it, where [`Op::requires`] cannot tell afterwards.
fn required_by(name: &str, op: &Operation) -> Option<Feature> {
    let kind = op.attribute("kind").and_then(Attribute::case).unwrap_or_default();
    Some(match name {
        "elect.sync" => Feature::Elect,
        "mapa" | "fence.mbarrier.init" => Feature::Clusters,
        _ if name.starts_with("cluster.") => Feature::Clusters,
        "mbarrier.try_wait.parity" | "mbarrier.arrive.expect_tx" | "prefetch.tensormap" => {
            Feature::Tma
        }
        "fence.proxy" if kind.starts_with("async") => Feature::Tma,
        "stmatrix" => Feature::StoreMatrix,
        "setmaxregister" => Feature::SetMaxRegisters,
        "redux.sync" if matches!(kind, "fmin" | "fmax") => Feature::FloatRedux,
        _ => return None,
    })
}

impl Spelling<'_, '_> {
    fn of(&self, name: &str) -> Lowered<String> {
        let Spelling { op, space, .. } = *self;
        let [a, b, c, d] = [0, 1, 2, 3].map(|operand| format!("${}", self.results + operand));
        let result = if self.results == 0 { "_" } else { "$0" };
        let case = |name| attribute(op, name, Attribute::case);
        let integer = |name| attribute(op, name, Attribute::integer);
        let group = || Lowered::Ok(if case("group")? == "cta_2" { 2 } else { 1 });
        Ok(match name {
            "elect.sync" => {
                format!("elect.sync _|$0, {}", if op.operands.is_empty() { "-1" } else { &a })
            }
            "shfl.sync" => {
                let in_range = if self.results == 2 { "|$1" } else { "" };
                format!("shfl.sync.{}.b32 $0{in_range}, {b}, {c}, {d}, {a}", case("kind")?)
            }
            "vote.sync" => format!("vote.sync.{} $0, {b}, {a}", case("kind")?),
            "redux.sync" => {
                let kind = match case("kind")? {
                    kind @ ("add" | "min" | "max") => format!("{kind}.s32"),
                    kind @ ("umin" | "umax") => format!("{}.u32", &kind[1..]),
                    kind @ ("fmin" | "fmax") => format!("{}.f32", &kind[1..]),
                    kind => format!("{kind}.b32"),
                };
                let option = |name, text| if flag(op, name) { text } else { "" };
                let (abs, nan) = (option("abs", ".abs"), option("nan", ".NaN"));
                format!("redux.sync.{kind}{abs}{nan} $0, {a}, {b}")
            }
            "match.sync" if case("kind")? == "any" => format!("match.any.sync $0, {b}, {a}"),
            "match.sync" => format!("match.all.sync $0|$1, {b}, {a}"),
            "bar.warp.sync" => format!("bar.warp.sync {a}"),
            "mapa" => format!("mapa.u64 $0, {a}, {b}"),
            "setmaxregister" => {
                let action = if case("action")? == "increase" { "inc" } else { "dec" };
                format!("setmaxnreg.{action} {}", integer("regCount")?)
            }
            "prefetch.tensormap" => "prefetch".into(),
            "cluster.arrive" | "cluster.arrive.relaxed" | "cluster.wait" => {
                format!("barrier.{name}")
            }
            "fence.mbarrier.init" => "fence.mbarrier_init".into(),
            "fence.proxy" => {
                format!("fence.proxy.{}", case("kind")?.replace("shared", "shared::cta"))
            }
            "mbarrier.init" if integer("layout").unwrap_or(0) == 0 => {
                format!("{}mbarrier.init{space}.b64 [{a}], {b}", self.guard_after(2))
            }
            "mbarrier.arrive.expect_tx" => format!(
                "{}mbarrier.arrive.expect_tx{space}.b64 {result}, [{a}], {b}",
                self.guard_after(2)
            ),
            "mbarrier.arrive.nocomplete" => {
                format!("mbarrier.arrive.noComplete{space}.b64 {result}, [{a}], {b}")
            }
            "mbarrier.test.wait" => format!("mbarrier.test_wait{space}.b64 $0, [{a}], {b}"),
            "ldmatrix" => format!(
                "ldmatrix{} {}, [{a}]",
                self.matrix(integer("num")? as usize)?,
                registers(0..self.results)
            ),
            "stmatrix" => {
                let count = op.operands.len().saturating_sub(1);
                format!("stmatrix{} [{a}], {}", self.matrix(count)?, registers(1..1 + count))
            }
            "cp.async.shared.global" => format!(
                "cp.async.{}.shared.global [{a}], [{b}], {}{}",
                case("modifier")?,
                integer("size")?,
                if op.operands.len() > 2 { ", $2" } else { "" }
            ),
            "cp.async.commit.group" => "cp.async.commit_group".into(),
            "cp.async.wait.group" => format!("cp.async.wait_group {}", integer("n")?),
            "cp.async.mbarrier.arrive" => {
                format!("{name}{}{space}.b64 [{a}]", if flag(op, "noinc") { ".noinc" } else { "" })
            }
            "tcgen05.ld" if op.operands.len() == 1 && case("shape")? == "shape_32x32b" => format!(
                "tcgen05.ld.32x32b.x{}{} {}, [{a}]",
                self.results,
                if flag(op, "pack") { ".pack::16b" } else { "" },
                registers(0..self.results)
            ),
            "cp.async.bulk.commit.group" => "cp.async.bulk.commit_group".into(),
            "cp.async.bulk.wait_group" => {
                format!(
                    "cp.async.bulk.wait_group{} {}",
                    if flag(op, "read") { ".read" } else { "" },
                    integer("group")?
                )
            }
            "cp.async.bulk.tensor.shared.cluster.global" => self.tensor_load()?,
            "cp.async.bulk.tensor.global.shared.cta" => self.tensor_store()?,
            "cp.async.bulk.tensor.reduce" => self.tensor_reduce(case("redKind")?)?,
            "wgmma.fence.aligned" => "wgmma.fence".into(),
            "wgmma.commit.group.sync.aligned" => "wgmma.commit_group".into(),
            "wgmma.wait.group.sync.aligned" => format!("wgmma.wait_group {}", integer("group")?),
            "tcgen05.alloc" => format!("tcgen05.alloc.cta_group::{}{space} [{a}], {b}", group()?),
            "tcgen05.dealloc" => format!("tcgen05.dealloc.cta_group::{} {a}, {b}", group()?),
            "tcgen05.relinquish_alloc_permit" => format!("{name}.cta_group::{}", group()?),
            "tcgen05.cp" if op.attribute("srcFormat").is_none() => {
                let spread = match case("multicast").unwrap_or("none") {
                    "none" => String::new(),
                    spread => format!(".{}", spread.replace("warpx2_", "warpx2::")),
                };
                let shape = case("shape")?.trim_start_matches("shape_");
                format!("tcgen05.cp.cta_group::{}.{shape}{spread} [{a}], {b}", group()?)
            }
            "tcgen05.commit" => self.commit(group()?),
            "tcgen05.fence" => format!("tcgen05.fence::{}_thread_sync", case("kind")?),
            "tcgen05.wait" => {
                format!("tcgen05.wait::{}", if case("kind")? == "load" { "ld" } else { "st" })
            }
            _ => return unknown(op),
        })
    }

    /// The guard, if there is an operand beyond the first `count`.
    fn guard_after(&self, count: usize) -> String {
        if self.op.operands.len() > count {
            format!("@${} ", self.results + count)
        } else {
            String::new()
        }
    }

    fn commit(&self, group: u32) -> String {
        let (multicast, mask) =
            if self.op.operands.len() > 1 { (".multicast::cluster", ", $1") } else { ("", "") };
        format!("tcgen05.commit.cta_group::{group}{}{multicast} [$0]{mask}", self.space)
    }

    fn matrix(&self, count: usize) -> Lowered<String> {
        let (layout, element) = (
            attribute(self.op, "layout", Attribute::case)?,
            attribute(self.op, "eltType", Attribute::case)?,
        );
        let Some(Attribute::Dialect { body, .. }) = self.op.attribute("shape") else {
            return invalid("the shape is missing");
        };
        // `m = 8, n = 8`, which may follow the attribute's name.
        let sizes = body.rsplit('<').next().unwrap_or(body);
        let shape: String = sizes.chars().filter(char::is_ascii_alphanumeric).collect();
        Ok(format!(
            ".{shape}.x{count}{}{}.{element}",
            if layout == "col" { ".trans" } else { "" },
            self.space
        ))
    }

    /// The operands of each of a TMA operation's `N` segments, as `$` names.
    fn tile_segments<const N: usize>(&self) -> Lowered<[Vec<String>; N]> {
        match self.op.attribute("mode").and_then(Attribute::case) {
            None | Some("tile") => {}
            Some(mode) => return unsupported(format!("TMA copies in the mode `{mode}`")),
        }
        let mut names = (0..).map(|index| format!("${index}"));
        Ok(exactly(&segments(self.op)?, "operand segments")?
            .map(|segment: &[Value]| names.by_ref().take(segment.len()).collect()))
    }

    fn tensor_load(&self) -> Lowered<String> {
        let [_, _, coordinates, mbarrier, _offsets, mask, _hint, guard] = self.tile_segments()?;
        let paired = self.op.attribute("group").and_then(Attribute::case) == Some("cta_2");
        Ok(format!(
            "{} cp.async.bulk.tensor.{}d.shared::cluster.global.mbarrier::complete_tx::bytes.cta_group::{}{} [$0], [$1, {{{}}}], [{}]{}",
            prefixed("@", &guard),
            coordinates.len(),
            1 + u32::from(paired),
            if mask.is_empty() { "" } else { ".multicast::cluster" },
            coordinates.join(","),
            mbarrier.concat(),
            prefixed(", ", &mask),
        ))
    }

    fn tensor_reduce(&self, kind: &str) -> Lowered<String> {
        let [_, _, coordinates, _hint] = self.tile_segments()?;
        let (rank, coordinates) = (coordinates.len(), coordinates.join(","));
        Ok(format!(
            "cp.reduce.async.bulk.tensor.{rank}d.global.shared::cta.{kind}.bulk_group [$0, {{{coordinates}}}], [$1]"
        ))
    }

    fn tensor_store(&self) -> Lowered<String> {
        let [_, _, coordinates, _hint, guard] = self.tile_segments()?;
        let (guard, rank, coordinates) =
            (prefixed("@", &guard), coordinates.len(), coordinates.join(","));
        Ok(format!(
            "{guard} cp.async.bulk.tensor.{rank}d.global.shared::cta.bulk_group [$0, {{{coordinates}}}], [$1]"
        ))
    }
}

fn prefixed(prefix: &str, names: &[String]) -> String {
    names.iter().flat_map(|name| [prefix, name]).collect()
}

fn registers(indices: std::ops::Range<usize>) -> String {
    format!("{{{}}}", indices.map(|index| format!("${index}")).collect::<Vec<_>>().join(","))
}
