"""The table of the private names of Ray, IPython, ipykernel and cloudpickle that this package uses.

A library may rename a private name in any release, so `compat` compares this table with the installed library.

The table gives members by their owner, which is `module` or `module:Class`. A member is written in one of four ways:

    name          an attribute, an attribute that the class's methods set, or a protobuf field
    name(a,b)     a function that takes these parameters
    name<a,b>     a function whose stack frames we find by name, and the local variables that we read there
    'text'        a flag, variable or setting that appears in the module's file
"""

import enum
from collections.abc import Mapping
from dataclasses import dataclass

Version = tuple[int, ...]

# Ray 2.52 reads a worker's job id and raylet from the environment only once, when its native library loads.
OLDEST_RAY_WITH_FORKED_WORKERS = (2, 61)


class Severity(enum.Enum):
    """What happens when a name is missing."""

    NOTICE = enum.auto()
    """We say what is lost, and continue."""
    ERROR = enum.auto()
    """The feature cannot work, so we raise an error."""
    DATA = enum.auto()
    """Data could be lost or wrong without any message, so we raise an error."""


@dataclass(frozen=True)
class Use:
    """A row of the table: the private names that one feature needs."""

    scope: str
    """The key of `SCOPES` under which the names are checked."""
    severity: Severity
    loss: str
    """What happens without the names, as a clause that can follow "so"."""
    members: Mapping[str, str]
    """For each owner, its members with spaces between them."""
    since: Version = ()
    """The oldest version that is known to have the names. Older versions are not checked."""
    before: Version | None = None
    """The first version that no longer needs the names."""


SCOPES: Mapping[str, str] = {
    "driver": "ray",  # checked when a process connects to Ray
    "node": "ray",  # checked before we start Ray's daemons
    "gcs": "ray",  # checked by the head process
    "native": "ray",  # only the doctor and the tests check it, because that reads a large binary
    "dashboard": "ray.dashboard",  # boot/run_dashboard.py makes its own check, because it cannot import this module
    "data": "ray.data",
    "train": "ray.train.v2.api.data_parallel_trainer",
    "tuner": "ray.tune.tuner",
    "tune": "ray.tune",
    "ax": "ray.tune.search.ax",
    "rllib": "ray.rllib",
    "IPython": "IPython.core.interactiveshell",
    "ipykernel": "ipykernel.ipkernel",
    "cloudpickle": "cloudpickle",
}
"""The groups of rows that are checked together. Each is checked only if the module beside it is already imported."""

_NOTICE, _ERROR, _DATA = Severity.NOTICE, Severity.ERROR, Severity.DATA
_WORKER = "ray._private.worker"
_COMMON = "ray.core.generated.common_pb2"
_GCS = "ray.core.generated.gcs_pb2"
_AUTOSCALER = "ray.core.generated.autoscaler_pb2"
_SHELL = "IPython.core.interactiveshell"

LEAN_START = Use(
    "node",
    _NOTICE,
    "it is started through ray.init(). That is slower, runs Ray's own start-up with its look-ups of cloud metadata "
    "addresses, and gives all workers the folder and environment of the first notebook",
    {
        "ray._private.node": "Node(ray_params,head,shutdown_at_exit,spawn_reaper)",
        "ray._private.node:Node": "start_api_server gcs_address node_id node_ip_address webui_url "
        "get_session_dir_path get_logs_dir_path get_gcs_client 'default_worker.py'",
        "ray._private.parameter": "RayParams(node_ip_address,num_cpus,num_gpus,memory,object_store_memory,resources) "
        "RayParams(plasma_directory,temp_dir,include_dashboard,dashboard_host,dashboard_port,gcs_address,labels) "
        "RayParams(dashboard_agent_listen_port,runtime_env_agent_port,no_monitor,include_log_monitor) "
        "RayParams(worker_path,setup_worker_path,_system_config)",
        "ray._private.services": "start_ray_process(command,process_type) get_node(gcs_address,node_id) "
        "get_node_ip_address ProcessInfo.process '--dashboard_agent_command=' '--runtime_env_agent_command=' "
        "'--session_dir=' '--node_id=' '--gcs-address=' 'dashboard.py'",
        "ray._private.ray_constants": "'gcs_server'",
        "ray._private.utils": "get_dashboard_dependency_error",
        "ray._private.log_monitor": "is_proc_alive LogMonitor(gcs_address) LogMonitor.run",
        "ray._private.workers.setup_worker": "parser '--serialized-runtime-env-context' '--language'",
    },
)
"""The row that `node.start` needs to start Ray's daemons itself."""

TABLE: tuple[Use, ...] = (
    # Ray, in a driver whose variables are saved.
    Use(
        "driver",
        _NOTICE,
        "each cell waits until the arrays from `ray.get` are saved",
        {"ray._private.serialization": "unpack_pickle5_buffers"},
    ),
    # Ray, in a worker. The driver checks it, since a worker has nobody to tell.
    Use(
        "driver",
        _NOTICE,
        "every task runs again after a crash",
        {
            "ray._private.function_manager:FunctionActorManager": "fetch_and_register_remote_function(key) "
            "fetch_registered_method(key) _function_execution_info",
            _WORKER: "Worker.deserialize_objects(serialized_objects,object_refs) Worker.main_loop",
            "ray._private.serialization": "_object_ref_deserializer _actor_handle_deserializer",
            "ray._raylet": "split_buffer unpack_pickle5_buffers MessagePackSerializer.loads CoreWorker.get_objects "
            "CoreWorker.get_current_runtime_env CoreWorker.get_current_task_id CoreWorker.get_task_depth",
            "ray.remote_function:RemoteFunction": "_remote _function _uuid _last_export_cluster_and_job",
            "ray.actor": "ActorClass._remote ActorHandle._actor_method_call",
        },
    ),
    Use(
        "driver",
        _NOTICE,
        "deadlocks are not found, and workers may not show their stacks",
        {
            _WORKER: "Worker.record_task_log_start(task_id) Worker.actors Worker.actor_id "
            "Worker.get_objects<object_refs,timeout> wait<ray_waitables,num_returns,timeout>",
            "ray._private.function_manager": "'actor_method_executor'",
            "ray._raylet": "CoreWorker.wait CoreWorker.get_worker_id CoreWorker.current_actor_max_concurrency",
        },
    ),
    Use("native", _NOTICE, "deadlocks of async actors are not found", {"ray._raylet": "'AsyncIO'"}),
    # Ray, in a driver.
    Use(
        "driver",
        _NOTICE,
        "tasks may keep an earlier folder, environment or settings of the kernel",
        {
            "ray.remote_function:RemoteFunction": "_remote _function _uuid",
            "ray.remote_function": "'serialized_runtime_env_info'",
            "ray.actor": "ActorClass._remote '__ray_metadata__' 'modified_class'",
            "ray.job_config:JobConfig": "_serialize _py_driver_sys_path",
        },
    ),
    Use(
        "driver",
        _DATA,
        "an ObjectRef from before a restart of Ray could give the value of another object",
        {"ray._private.state": "next_job_id", _WORKER: "'next_job_id'"},
    ),
    Use(
        "driver",
        _NOTICE,
        "workers do not follow changes to this process's folder and import path, and a call after ray.shutdown() "
        "may start a second Ray",
        {"ray._private.auto_init_hook": "auto_init_ray", _WORKER: "init shutdown"},
    ),
    Use(
        "driver",
        _NOTICE,
        "a thread that waits in ray.get() can end this process when Ray dies",
        {_WORKER: "global_worker Worker.get_objects(object_refs,timeout)"},
    ),
    Use(
        "driver",
        _NOTICE,
        "a thread that drops an ObjectRef can end this process when Ray dies",
        {_WORKER: "disconnect", "ray._raylet": "CoreWorker.shutdown_driver"},
    ),
    Use(
        "driver",
        _NOTICE,
        "a SIGTERM to this process raises an exception in the running cell",
        {"ray._private.utils": "set_sigterm_handler"},
    ),
    Use(
        "driver",
        _NOTICE,
        "workers' output may appear under the wrong cell, and a dying Ray prints its logs here",
        {_WORKER: "print_worker_logs"},
    ),
    Use(
        "driver",
        _NOTICE,
        "a process that imported Ray before it attached may use the wrong address, token or settings",
        {
            "ray._private.ray_constants": "RAY_ENABLE_UV_RUN_RUNTIME_ENV ENABLE_RAY_CLUSTER",
            "ray._raylet": "Config.initialize",
            "ray._raylet:AuthenticationTokenLoader": "instance reset_cache has_token",
        },
    ),
    Use(
        "driver",
        _NOTICE,
        "ray.init() fails in a script that is started from the notebook",
        {"ray.client_builder": "ClientBuilder._init_args", _WORKER: "'_init_args' '_skip_env_hook'"},
    ),
    Use(
        "driver",
        _NOTICE,
        "%ray_cancel cannot end tasks and actors",
        {
            f"{_WORKER}:Worker": "current_task_id current_job_id",
            _WORKER: "'worker.core_worker' 'worker.gcs_client'",
            "ray._private.state": "state._connect_and_get_accessor",
            "ray._raylet:CoreWorker": "get_pending_children_task_ids deserialize_and_register_object_ref "
            "deserialize_and_register_actor_handle",
        },
    ),
    Use(
        "driver",
        _NOTICE,
        "actor handles and placement groups are not restored, and --keep-actors does not work",
        {
            "ray.actor": "ActorClass._remote '__ray_ready__'",
            "ray.actor:ActorHandle": "_actor_id _actor_method_call _serialization_helper _deserialization_helper",
            "ray._private.state": "state.actor_table state.placement_group_table 'IsDetached' 'State' 'REMOVED'",
            "ray._private.client_mode_hook": "client_mode_hook",
            "ray._raylet:CoreWorker": "get_all_reference_counts serialize_actor_handle",
        },
    ),
    Use(
        "driver",
        _NOTICE,
        "ObjectRefs whose tasks are unfinished do not come back after a crash",
        {
            "ray.remote_function:RemoteFunction": "_remote(args,kwargs,serialized_runtime_env_info) _pickled_function",
            "ray._private.ray_constants": "OBJECT_METADATA_TYPE_ACTOR_HANDLE",
            "ray._raylet": "MessagePackSerializedObject.to_bytes SerializedObject.contained_object_refs "
            "CoreWorker.get_pending_children_task_ids",
            "ray.cloudpickle.cloudpickle": "_DYNAMIC_CLASS_TRACKER_BY_ID",
        },
    ),
    Use(
        "driver",
        _NOTICE,
        "restored remote functions and classes may be tied to the cluster on which they were saved",
        {
            "ray.remote_function:RemoteFunction": "_function _default_options",
            "ray.actor": "_ActorClassMetadata.modified_class '__ray_metadata__' '__ray_actor_class__' "
            "'_default_options'",
        },
    ),
    Use(
        "driver",
        _NOTICE,
        "the values of ObjectRefs are not saved or not restored",
        {
            "ray._raylet": "CoreWorker.get_objects RawSerializedObject SerializedObject",
            _WORKER: "Worker.get_serialization_context",
            "ray._private.serialization": "SerializationContext.serialize",
        },
    ),
    Use(
        "driver",
        _DATA,
        "a restored ObjectRef could hold a ref to another object, or instances of a class that is not yours",
        {
            "ray._private.serialization": "_object_ref_deserializer _actor_handle_deserializer",
            "ray.cloudpickle.cloudpickle": "_DYNAMIC_CLASS_TRACKER_BY_CLASS _lookup_class_or_track",
        },
    ),
    # Ray, in the head process and in the node process of a batch worker.
    LEAN_START,
    Use(
        "node",
        _NOTICE,
        "a start may fail while the raylet waits for the ports of the dashboard's agent",
        {
            "ray._raylet": "persist_port METRICS_AGENT_PORT_NAME METRICS_EXPORT_PORT_NAME "
            "DASHBOARD_AGENT_LISTEN_PORT_NAME"
        },
        since=(2, 54),
    ),
    Use(
        "node",
        _NOTICE,
        "a start can hang while Ray asks the GPU driver for the GPU's model",
        {
            "ray._private.accelerators.nvidia_gpu:NvidiaGPUAcceleratorManager": "_gpu_name_to_accelerator_type "
            "get_current_node_accelerator_type"
        },
    ),
    Use(
        "node",
        _NOTICE,
        "forwarding workers' output uses more CPU, and old log files are not deleted",
        {
            "ray._private.log_monitor:LogMonitor": "gcs_client should_update_filenames logs_dir is_proc_alive_fn "
            "check_log_files_and_publish_updates open_file_infos closed_file_infos log_filenames",
            "ray._private.log_monitor:LogFileInfo": "filename file_handle worker_pid",
        },
    ),
    Use(
        "node",
        _NOTICE,
        "the head process uses more memory and starts more slowly",
        {"ray.util.serialization_addons": "apply"},
    ),
    Use(
        "node",
        _NOTICE,
        "workers do not record what they import, and go on running a module after you edit it",
        {f"{_WORKER}:Worker": "node actor_id current_task_id", "ray._raylet:CoreWorker": "get_all_reference_counts"},
    ),
    Use(
        "node",
        _NOTICE,
        "workers cannot be started as forks, and start more slowly",
        {"ray._raylet": "getproctitle setproctitle"},
        since=OLDEST_RAY_WITH_FORKED_WORKERS,
    ),
    Use(
        "gcs",
        _ERROR,
        "ray-notebook cannot tell whether Ray is alive",
        {
            "ray._raylet": "GcsClient",
            "ray._raylet:InnerGcsClient": "get_all_node_info(timeout) internal_kv_put internal_kv_get "
            "get_all_job_info(skip_submission_job_info_field,skip_is_running_tasks_field,timeout)",
            _GCS: "GcsNodeInfo.state GcsNodeInfo.ALIVE",
            f"{_GCS}:JobTableData": "job_id is_dead driver_pid driver_address config",
            _COMMON: "Address.ip_address JobConfig.ray_namespace",
        },
    ),
    Use(
        "gcs",
        _NOTICE,
        "%ray_status, the card and the sidebar cannot show nodes, actors and waiting work",
        {
            "ray._raylet": "GcsClientOptions.create",
            "ray._raylet:GlobalStateAccessor": "connect get_actor_table get_all_resource_usage get_worker_table "
            "get_placement_group_table",
            f"{_GCS}:GcsNodeInfo": "node_id node_manager_hostname node_manager_address is_head_node resources_total "
            "labels death_info",
            _GCS: "ResourceUsageBatchData.batch ResourceUsageBatchData.resource_load_by_shape "
            "ResourceLoad.resource_demands",
            f"{_GCS}:ResourcesData": "node_id resources_total resources_available",
            f"{_GCS}:ResourceDemand": "shape num_ready_requests_queued num_infeasible_requests_queued backlog_size",
            f"{_GCS}:ActorTableData": "actor_id job_id node_id pid state name class_name ray_namespace is_detached "
            "required_resources resource_mapping num_restarts death_cause end_time owner_address ActorState "
            "DEPENDENCIES_UNREADY PENDING_CREATION ALIVE RESTARTING DEAD",
            f"{_GCS}:WorkerTableData": "is_alive worker_type exit_type end_time_ms pid",
            f"{_GCS}:PlacementGroupTableData": "placement_group_id state strategy bundles name creator_job_id "
            "CREATED REMOVED",
            f"{_COMMON}:ActorDeathCause": "oom_context creation_task_failure_context actor_died_error_context",
            f"{_COMMON}:ActorDiedErrorContext": "error_message reason Reason OWNER_DIED RAY_KILL OUT_OF_SCOPE "
            "REF_DELETED",
            _COMMON: "WORKER NODE_OUT_OF_MEMORY SYSTEM_ERROR PlacementStrategy Bundle.unit_resources Bundle.node_id "
            "NodeDeathInfo.reason_message RayException.formatted_exception_string ResourceMapEntry.name "
            "ResourceMapEntry.resource_ids ResourceId.index ResourceId.quantity",
        },
    ),
    Use(
        "gcs",
        _NOTICE,
        "work that waits for a node label is not explained, and may get a batch worker that cannot run it",
        {
            _GCS: "ActorTableData.label_selector ResourceDemand.label_selectors",
            _COMMON: "Bundle.label_selector TaskInfoEntry.label_selector LabelSelector.label_constraints "
            "LABEL_OPERATOR_NOT_IN",
            f"{_COMMON}:LabelSelectorConstraint": "label_key label_values operator",
            _AUTOSCALER: "ResourceRequest.label_selectors",
        },
    ),
    Use(
        "gcs",
        _NOTICE,
        "tasks are not counted, and those of a busy kernel cannot be cancelled",
        {
            "ray._raylet:GlobalStateAccessor": "get_task_events",
            f"{_GCS}:TaskEvents": "task_id job_id task_info state_updates",
            f"{_GCS}:TaskStateUpdate": "state_ts_ns error_info",
            f"{_COMMON}:TaskInfoEntry": "type name job_id actor_id parent_task_id required_resources",
            _COMMON: "NIL PENDING_NODE_ASSIGNMENT RUNNING FINISHED FAILED NORMAL_TASK ACTOR_TASK TASK_CANCELLED "
            "RayErrorInfo.error_type",
        },
    ),
    Use(
        "gcs",
        _NOTICE,
        "%ray_inspect cannot list tasks, errors or objects",
        {
            "ray._raylet": "AuthenticationTokenLoader.get_token_for_http_header",
            "ray.core.generated.gcs_service_pb2": "GetTaskEventsRequest.filters GetTaskEventsRequest.limit "
            "GetTaskEventsReply.events_by_task GetTaskEventsReply.num_truncated GetTaskEventsReply.num_total_stored",
            "ray.core.generated.core_worker_pb2": "GetCoreWorkerStatsRequest.include_task_info "
            "GetCoreWorkerStatsReply.running_task_ids",
            _GCS: "TaskEvents.attempt_number ActorTableData.start_time",
            f"{_GCS}:TaskStateUpdate": "node_id worker_id worker_pid",
            _COMMON: "PENDING_ARGS_AVAIL RayErrorInfo.error_message RayErrorInfo.actor_died_error "
            "CoreWorkerStats.pid Address.node_id",
            f"{_COMMON}:ObjectRefInfo": "object_size local_ref_count submitted_task_ref_count contained_in_owned "
            "pinned_in_memory",
        },
    ),
    Use(
        "driver",
        _NOTICE,
        "a cell's progress and its unfetched errors are not shown",
        {
            _WORKER: "Worker.raise_errors(serialized_objects) Worker.current_task_id",
            "ray._raylet": "CoreWorker.object_exists CoreWorker.get_pending_children_task_ids",
            "ray._private.ray_constants": "'MAX_APPLICATION_ERROR_LEN'",
            _COMMON: "RayException.formatted_exception_string TASK_EXECUTION_EXCEPTION WORKER_DIED OUT_OF_MEMORY "
            "NODE_DIED RUNTIME_ENV_SETUP_FAILED",
        },
    ),
    Use(
        "gcs",
        _NOTICE,
        "the work of a crashed kernel ends a minute after the crash",
        {
            _COMMON: "DRIVER ObjectRefInfo.object_id ResourceAllocations.resource_slots Address.worker_id",
            f"{_COMMON}:CoreWorkerStats": "worker_id job_id actor_id worker_type ip_address port used_resources "
            "object_refs num_running_tasks num_executed_tasks task_queue_length num_pending_tasks num_owned_objects "
            "num_owned_actors",
            _GCS: "GcsNodeInfo.node_manager_port ActorTableData.placement_group_id "
            "PlacementGroupTableData.creator_actor_id PlacementGroupTableData.is_detached",
            "ray.core.generated.core_worker_pb2": "ExitRequest.force_exit",
            "ray.core.generated.node_manager_pb2": "GetNodeStatsRequest.include_memory_info "
            "GetNodeStatsReply.core_workers_stats CancelWorkerLeaseRequest.lease_id ReturnWorkerLeaseRequest.lease_id "
            "ReportWorkerBacklogRequest.worker_id",
            "ray.core.generated.gcs_service_pb2": "GetAllNodeInfoRequest GetAllActorInfoRequest.filters "
            "GetAllJobInfoRequest.job_or_submission_id GetAllResourceUsageReply.resource_usage_data "
            "GetAllPlacementGroupRequest KillActorViaGcsRequest.no_restart RemovePlacementGroupRequest",
        },
    ),
    Use(
        "gcs",
        _NOTICE,
        "%ray_start does not name left-over detached actors",
        {
            _GCS: "ActorTableData.function_descriptor",
            _COMMON: "FunctionDescriptor.python_function_descriptor PythonFunctionDescriptor.module_name",
        },
    ),
    Use(
        "gcs",
        _NOTICE,
        "the sidebar cannot end an actor",
        {
            "ray.core.generated.core_worker_pb2:ActorHandle": "actor_id owner_id owner_address creation_job_id "
            "actor_language actor_cursor actor_creation_task_function_descriptor",
            _COMMON: "JAVA FunctionDescriptor.java_function_descriptor JavaFunctionDescriptor.class_name",
        },
    ),
    Use(
        "gcs",
        _NOTICE,
        "pools of batch workers do not grow or shrink with the work",
        {
            "ray._raylet:InnerGcsClient": "get_cluster_resource_state drain_node",
            _AUTOSCALER: "GetClusterResourceStateReply.cluster_resource_state GangResourceRequest.requests "
            "DRAIN_NODE_REASON_IDLE_TERMINATION DRAIN_NODE_REASON_PREEMPTION DrainNodeReason NodeStatus IDLE "
            "DRAINING DEAD ResourceRequestByCount.request ResourceRequestByCount.count",
            f"{_AUTOSCALER}:ClusterResourceState": "node_states pending_resource_requests "
            "pending_gang_resource_requests",
            f"{_AUTOSCALER}:NodeState": "node_id status idle_duration_ms available_resources",
            f"{_AUTOSCALER}:ResourceRequest": "resources_bundle placement_constraints",
            f"{_AUTOSCALER}:PlacementConstraint": "affinity anti_affinity",
        },
    ),
    Use(
        "gcs",
        _NOTICE,
        "the progress of experiments is not shown, and RLlib gateways do not work",
        {
            "ray.experimental.internal_kv": "internal_kv_get_gcs_client",
            "ray._raylet:InnerGcsClient": "internal_kv_keys internal_kv_multi_get internal_kv_del",
        },
    ),
    Use(
        "gcs",
        _NOTICE,
        "the logs of Tune trials are not kept",
        {
            "ray._raylet": "GcsLogSubscriber.subscribe GcsLogSubscriber.poll InnerGcsClient.publish_logs",
            "ray._private.ray_constants": "':task_name:' ':actor_name:'",
        },
    ),
    Use(
        "native",
        _NOTICE,
        "Ray may end the kernel when the GCS or the raylet dies",
        {"ray._raylet": "'gcs_rpc_server_reconnect_timeout_s' 'RAYLET_PID'", "ray._private.node": "'plasma_store'"},
    ),
    Use(
        "native",
        _NOTICE,
        "Ray may refuse or ignore the settings that we start it with",
        {
            "ray._raylet": "'enable_worker_prestart' 'prestart_worker_first_driver' 'event_stats' "
            "'raylet_client_connect_timeout_milliseconds' 'raylet_client_num_connect_attempts' "
            "'enable_metrics_collection' 'enable_open_telemetry' 'preload_python_modules'",
            _WORKER: "'_memory' '_node_ip_address' '_plasma_directory' '_temp_dir'",
        },
    ),
    Use(
        "native",
        _NOTICE,
        "running tasks are not counted, and `await ref` waits for ever after Ray dies",
        {"ray._raylet": "'ray::' 'object_ref'", "ray._private.ray_constants": "'ray::IDLE'"},
    ),
    Use(
        "native",
        _NOTICE,
        "a worker that Ray ends may print a needless traceback",
        {"ray._raylet": "'ray_terminate_msg'"},
    ),
    # Ray's optional libraries.
    Use(
        "dashboard",
        _NOTICE,
        "`ray list` and `ray.util.state` fail without --dashboard",
        {
            "ray.dashboard.state_aggregator": "StateAPIManager(state_data_source_client,thread_pool_executor)",
            "ray.dashboard.state_api_utils": "options_from_req summary_options_from_req",
            "ray.util.state.state_manager": "StateDataSourceClient(gcs_channel,gcs_client) NodeManagerServiceStub "
            "StateDataSourceClient.get_raylet_stub StateDataSourceClient.get_runtime_envs_info JobDetails "
            "GetRuntimeEnvsInfoRequest GetRuntimeEnvsInfoReply RAY_MAX_LIMIT_FROM_DATA_SOURCE DataSourceUnavailable",
        },
    ),
    Use(
        "dashboard",
        _ERROR,
        "the dashboard cannot be kept from calling cloud metadata addresses, and --dashboard does not start it",
        {"ray.dashboard.modules.usage_stats.usage_stats_head": "UsageStatsHead.run"},
    ),
    Use(
        "data",
        _NOTICE,
        "a Dataset may not be saved, and a job cannot tell whether it has changed",
        {"ray.data.dataset:Dataset": "_uuid __getstate__"},
    ),
    Use(
        "data", _NOTICE, "Ray Data's settings do not come back after a crash", {"ray.data.context": "_default_context"}
    ),
    Use(
        "train",
        _NOTICE,
        "Train runs are not shown, and are not followed after a crash",
        {
            "ray.train.v2.api.data_parallel_trainer:DataParallelTrainer": "_create_default_callbacks train_run_context "
            "train_loop_per_worker train_loop_config datasets data_config backend_config scaling_config run_config",
            "ray.train.v2.api.config": "RunConfig.storage_context ScalingConfig._resources_per_worker_not_none",
            "ray.train.v2._internal.execution.callback": "ControllerCallback.after_controller_start "
            "ControllerCallback.after_controller_state_update ControllerCallback.after_controller_finish(result) "
            "WorkerGroupCallback.before_worker_group_start WorkerGroupCallback.after_worker_group_start "
            "ReportCallback.after_report(training_report,metrics)",
            "ray.train.v2._internal.execution.controller": "TrainController.abort",
            "ray.train.v2._internal.execution.controller.state": "RunningState RestartingState ResizingState "
            "AbortedState",
            "ray.train.v2._internal.execution.storage:StorageContext": "storage_filesystem storage_fs_path",
            "ray.train.v2._internal.execution.worker_group": "WorkerGroup.get_workers WorkerGroupContext.train_fn_ref",
            "ray.train.v2._internal.util:ObjectRefWrapper": "_ref",
            "ray.data.dataset:Dataset": "_logical_plan",
            "ray.data._internal.logical.interfaces:Operator": "post_order_iter input_dependencies",
            "ray.data._internal.execution.interfaces:RefBundle": "block_refs",
        },
    ),
    Use(
        "tuner",
        _NOTICE,
        "the report on a crash does not say how to resume a Tuner",
        {
            "ray.tune.tuner:Tuner": "_is_ray_client _local_tuner",
            "ray.tune.impl.tuner_internal:TunerInternal": "get_run_config trainable",
        },
    ),
    Use(
        "tune",
        _DATA,
        "ray_notebook.tune could lose trials or resume them wrongly. Use tune.Tuner directly for now",
        {
            "ray.tune.tune": "TuneController",
            "ray.tune.execution.tune_controller:TuneController": "setup_experiments(experiments,total_num_samples) "
            "add_trial(trial) step cleanup checkpoint(force,wait) _update_trial_queue(blocking,timeout) "
            "_maybe_add_actors _maybe_reuse_cached_actor(trial) _mark_trial_to_checkpoint(trial) "
            "_process_trial_result(trial,result) _process_trial_save(trial,checkpoint_value) "
            "_process_trial_failure(trial,exception) _wrapped _max_pending_trials _placeholder_resolvers "
            "_scheduler_alg _search_alg _checkpoint_manager _trial_to_actor _actor_manager _actor_cache "
            "_staged_trials _running_trials _pending_trials _storage",
            "ray.tune.execution.experiment_state:_ExperimentCheckpointManager": "_storage "
            "_sync_every_n_trial_checkpoints",
            "ray.air.execution._internal.actor_manager:RayActorManager": "num_pending_actors num_live_actors cleanup",
            "ray.tune.utils.object_cache:_ObjectCache": "num_cached_objects increase_max decrease_max",
            "ray.train._internal.session": "_TrainingResult(checkpoint,metrics)",
            "ray.train._internal.storage:StorageContext": "experiment_driver_staging_path experiment_fs_path syncer "
            "trial_fs_path trial_dir_name experiment_dir_name storage_filesystem current_checkpoint_index",
            "ray.train._internal.checkpoint_manager:_CheckpointManager": "_checkpoint_results _checkpoint_config "
            "_latest_checkpoint_result checkpoint_config register_checkpoint",
            "ray.tune.experiment.config_parser": "_create_trial_from_spec _make_parser",
            "ray.tune.experiment": "Experiment.get_trainable_name Experiment.spec Trial(stub,storage)",
            "ray.tune.experiment:Trial": "run_metadata relative_logdir storage latest_checkpoint_result "
            "create_placement_group_factory init_local_path",
            "ray.tune.trainable.metadata:_TrainingRunMetadata": "start_time num_failures error_filename last_result "
            "pickled_error_filename last_result_time metric_analysis metric_n_steps checkpoint_manager",
            "ray.tune.trainable:Trainable": "_storage",
            "ray.tune.search.variant_generator": "_resolve_nested_dict format_vars",
            "ray.tune.utils.util": "flatten_dict merge_dicts",
            "ray.tune.search:BasicVariantGenerator": "_constant_grid_search _random_state max_concurrent",
            "ray.tune.search.sample": "_BackwardsCompatibleNumpyRng._rng",
            "ray.tune.search:ConcurrencyLimiter": "_limit_concurrency live_trials num_unfinished_live_trials",
            "ray.tune.search": "Searcher._mode SearchGenerator.searcher",
            "ray.tune.result": "RESULT_DUPLICATE DEFAULT_METRIC '_metric'",
            "ray.tune.schedulers:AsyncHyperBandScheduler": "_trial_info _brackets _time_attr _mode",
            "ray.tune.schedulers:MedianStoppingRule": "_results _time_attr _mode",
            "ray.tune.schedulers:ResourceChangingScheduler": "_base_scheduler",
        },
    ),
    Use(
        "tune",
        _NOTICE,
        "%ray_logs --trial does not show a trial's output",
        {
            "ray.tune.trainable.function_trainable": "FunctionTrainable.reset_config",
            "ray.tune.trainable.function_trainable:Trainable": "_open_logfiles get_auto_filled_metrics _trial_info",
        },
    ),
    Use(
        "tune",
        _NOTICE,
        "the trials of a batch_trainable wait for ever to be placed on the head node",
        {"ray._common.constants": "'__internal_head__'"},
    ),
    Use(
        "tune",
        _NOTICE,
        "the trials of a batch_trainable may fail, or report the wrong time for each result",
        {"ray.tune.trainable:Trainable": "train_buffered", "ray.tune.result": "TIME_THIS_ITER_S"},
    ),
    Use(
        "ax",
        _DATA,
        "a search with Ax could resume without what it has learned",
        {"ray.tune.search.ax:AxSearch": "_ax _space _live_trial_mapping"},
    ),
    Use(
        "rllib",
        _ERROR,
        "the gateway does not work",
        {
            "ray.rllib.env.single_agent_env_runner:SingleAgentEnvRunner": "_weights_seq_no _device _callbacks "
            "_env_to_module sample_get_state_and_metrics",
            "ray.rllib.env.multi_agent_env_runner:MultiAgentEnvRunner": "_weights_seq_no _device _callbacks "
            "_env_to_module sample_get_state_and_metrics",
            "ray.rllib.algorithms.algorithm_config": "AlgorithmConfig._module_to_env_connector",
            "ray.rllib.algorithms.algorithm": "Algorithm._get_env_id_and_creator",
            "ray.rllib.env.env_runner_group": "EnvRunnerGroup.foreach_env_runner_async_fetch_ready(return_actor_ids)",
        },
    ),
    Use(
        "rllib",
        _ERROR,
        "the gateway's exploration schedules would not advance",
        {"ray.rllib.env.single_agent_env_runner": "SingleAgentEnvRunner.num_env_steps_sampled_lifetime"},
        since=(2, 53),
    ),
    Use(
        "rllib",
        _ERROR,
        "the gateway could keep acting on old weights",
        {"ray.rllib.env.single_agent_env_runner": "SingleAgentEnvRunner._env_runner_state_server 'pull_if_newer'"},
        since=(2, 57),
    ),
    # The kernel.
    Use(
        "IPython",
        _DATA,
        "variables cannot be saved after each cell",
        {
            _SHELL: "ExecutionInfo.store_history ExecutionInfo.raw_cell",
            f"{_SHELL}:ExecutionResult": "execution_count info error_in_exec",
            f"{_SHELL}:InteractiveShell": "user_ns_hidden execution_count displayhook",
            "IPython.core.displayhook": "DisplayHook.prompt_count",
            "IPython.core.events": "EventManager.callbacks 'pre_run_cell' 'post_run_cell' 'post_execute'",
        },
    ),
    Use(
        "IPython",
        _NOTICE,
        "the cell that starts saving may be misnamed in the report of a crash",
        {"IPython.core.displayhook": "DisplayHook.exec_result"},
    ),
    Use(
        "IPython",
        _NOTICE,
        "a cell that runs its own event loop may wrongly be said to wait for Ray",
        {_SHELL: "InteractiveShell.run_code<>"},
    ),
    Use(
        "ipykernel",
        _NOTICE,
        "a restart that you ask for may be taken for a crash, and the last save may not finish",
        {"ipykernel.ipkernel:IPythonKernel": "do_shutdown(restart)"},
    ),
    Use(
        "ipykernel",
        _NOTICE,
        "the card, and the output and results of jobs, are not updated between cells",
        {"ipykernel.ipkernel:IPythonKernel": "io_loop session iopub_socket get_parent"},
    ),
    Use(
        "ipykernel",
        _NOTICE,
        "workers' output appears under the cell that attached to Ray",
        {"ipykernel.iostream:OutStream": "_thread_to_parent_header _thread_to_parent"},
        since=(6, 29),
        before=(7,),
    ),
    Use(
        "cloudpickle",
        _DATA,
        "functions and classes that cells define could be restored wrongly",
        {
            "cloudpickle.cloudpickle": "_get_or_create_tracker_id _DYNAMIC_CLASS_TRACKER_BY_ID _class_setstate "
            "_make_skeleton_class(type_constructor,bases,class_tracker_id) _make_skeleton_enum(class_tracker_id) "
            "_code_reduce Pickler.dispatch_table"
        },
    ),
)
