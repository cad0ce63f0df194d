//! The `gpu` dialect: the launch, and a thread's place in it.

use tilesim_isa::gpu::alu::Number;
use tilesim_isa::gpu::barrier::BarrierOp;
use tilesim_isa::gpu::{Op, Shape};
use tilesim_isa::number::Float;

use super::host::Stage;
use super::{
    Lowered, Lowering, Scalar, attribute, exactly, invalid, segments, unknown, unsupported,
};
use crate::mlir::{Attribute, Operation, Type, Value};

impl<'m, 't> Lowering<'m, 't> {
    pub(super) fn gpu(&mut self, name: &str, op: &'m Operation<'t>) -> Lowered<Vec<Scalar>> {
        let register = match name {
            "launch" => return self.launch(op).map(|()| Vec::new()),
            "printf" => return self.printf(op).map(|()| Vec::new()),
            "barrier" if op.operands.is_empty() => {
                let id = self.builder.constant(0, 32).reg;
                self.builder.emit(Op::Barrier(BarrierOp::Named {
                    aligned: true,
                    id,
                    threads: None,
                    waits: true,
                    count: None,
                }));
                return Ok(Vec::new());
            }
            "dynamic_shared_memory" => {
                let base = self.builder.dynamic_shared_memory();
                let [offset, size, stride] = [0, self.builder.shape.shared_bytes.into(), 1]
                    .map(|value| self.builder.constant(value, 64));
                return Ok(vec![base, base, offset, size, stride]);
            }
            "thread_id" => "tid",
            "block_dim" => "ntid",
            "block_id" => "ctaid",
            "grid_dim" => "nctaid",
            "cluster_id" => "clusterid",
            "cluster_dim" => "nclusterid",
            "cluster_block_id" => "cluster_ctaid",
            "cluster_dim_blocks" => "cluster_nctaid",
            _ => return unknown(op),
        };
        Ok(vec![self.coordinate(register, attribute(op, "dimension", Attribute::case)?)?])
    }

    fn coordinate(&mut self, register: &str, axis: &str) -> Lowered<Scalar> {
        match self.builder.special(&format!("{register}.{axis}")) {
            Some(value) => Ok(self.builder.resize(value, 64)),
            None => invalid(format!("there is no `%{register}.{axis}`")),
        }
    }

    fn launch(&mut self, op: &'m Operation<'t>) -> Lowered {
        if self.host.stage != Stage::BeforeLaunch || self.builder.len() != 0 {
            return unsupported("host code that does more than prepare one launch");
        }
        let segments = segments(op)?;
        let size = |index: usize, default: u32| match segments.get(index).copied() {
            Some(&[value]) => {
                let size = self.host_value(self.scalar(value)?)?;
                u32::try_from(size).or_else(|_| invalid(format!("the size {size} is out of range")))
            }
            _ => Ok(default),
        };
        let sizes =
            |first| Lowered::Ok([size(first, 1)?, size(first + 1, 1)?, size(first + 2, 1)?]);
        self.builder.shape = Shape {
            grid: sizes(1)?,
            block: sizes(4)?,
            cluster: sizes(7)?,
            shared_bytes: size(10, 0)?,
        };
        self.host.stage = Stage::Kernel;
        let [body] = exactly(&op.regions, "region")?;
        let registers = ["ctaid", "tid", "nctaid", "ntid", "clusterid", "cluster_nctaid"];
        for (arguments, register) in body.arguments.chunks(3).zip(registers) {
            for (&argument, axis) in arguments.iter().zip(["x", "y", "z"]) {
                let value = self.coordinate(register, axis)?;
                self.bind(&[argument], &[value])?;
            }
        }
        self.find_register_allocas(body);
        self.region(body)?;
        self.host.stage = Stage::AfterLaunch;
        Ok(())
    }

    fn printf(&mut self, op: &Operation) -> Lowered {
        let format = attribute(op, "format", Attribute::string)?.into();
        let promoted = |&operand: &Value| {
            let value = self.scalar(operand)?;
            Ok(match self.module.type_of(operand) {
                Type::Float(format) => {
                    self.builder
                        .convert(value, Number::Float(*format), Number::Float(Float::F64))
                        .reg
                }
                _ => value.reg,
            })
        };
        let arguments = op.operands.iter().map(promoted).collect::<Lowered<_>>()?;
        self.builder.emit(Op::Print { format, arguments });
        Ok(())
    }
}
