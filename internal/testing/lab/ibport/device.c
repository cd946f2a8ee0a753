// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
/* The device: how it comes and goes, and what it says about itself. */
#include "ibport.h"

/* Both are read when the device is added. */
static bool grh_required;
module_param(grh_required, bool, 0644);
MODULE_PARM_DESC(grh_required, "Send and receive only with a GRH, as a virtual function does");

static uint first_qpn;
module_param(first_qpn, uint, 0644);
MODULE_PARM_DESC(first_qpn, "The lowest queue pair number to hand out");

struct ibport ibport;

static int query_port(struct ib_device *device, u32 port, struct ib_port_attr *attr)
{
	struct settings s = ibport_settings();

	*attr = (struct ib_port_attr){
		.state = port_state(&s), .phys_state = s.info.portphysstate_linkdown >> 4,
		.lid = base_lid(&s), .lmc = lmc(&s),
		.sm_lid = be16_to_cpu(s.info.sm_lid), .sm_sl = s.info.neighbormtu_mastersmsl & 15,
		.subnet_timeout = s.info.clientrereg_resv_subnetto,
		.max_mtu = IB_MTU_4096, .active_mtu = s.info.neighbormtu_mastersmsl >> 4, .max_msg_sz = SZ_1G,
		.gid_tbl_len = GUIDS, .pkey_tbl_len = PKEYS, .port_cap_flags = ibport.rxe->port.attr.port_cap_flags,
		.max_vl_num = 1, .active_width = IB_WIDTH_4X, .active_speed = IB_SPEED_SDR,
	};
	return 0;
}

static int query_gid(struct ib_device *device, u32 port, int index, union ib_gid *gid)
{
	gid->global.subnet_prefix = index ? 0 : ibport_settings().info.gid_prefix;
	gid->global.interface_id = index ? 0 : ibport.guid;
	return 0;
}

static int query_pkey(struct ib_device *device, u32 port, u16 index, u16 *pkey)
{
	struct settings s = ibport_settings();

	*pkey = pkey_at(&s, index);
	return index < PKEYS ? 0 : -EINVAL;
}

static enum rdma_link_layer get_link_layer(struct ib_device *device, u32 port) { return IB_LINK_LAYER_INFINIBAND; }

static int get_port_immutable(struct ib_device *device, u32 port, struct ib_port_immutable *fixed)
{
	*fixed = (struct ib_port_immutable){
		.pkey_tbl_len = PKEYS, .gid_tbl_len = GUIDS, .max_mad_size = IB_MGMT_MAD_SIZE,
		.core_cap_flags = RDMA_CORE_PORT_IBA_IB | (ibport.grh_required ? RDMA_CORE_CAP_IB_GRH_REQUIRED : 0),
	};
	return 0;
}

/* Serves this host's requests to its own port. Those from the cable are answered in receive.c. */
static int process_mad(struct ib_device *device, int flags, u32 port, const struct ib_wc *wc, const struct ib_grh *grh,
		       const struct ib_mad *in, struct ib_mad *out, size_t *size, u16 *pkey_index)
{
	if (!ibport_is_for_agent((const void *)in))
		return IB_MAD_RESULT_SUCCESS;
	ibport_answer((const void *)in, (void *)out);
	return IB_MAD_RESULT_SUCCESS | IB_MAD_RESULT_REPLY;
}

static int from_cable(struct sk_buff *frame, struct net_device *cable, struct packet_type *type, struct net_device *first)
{
	struct link_signal signal;

	if (frame->protocol == htons(ETHER_TYPE_PACKET))
		ibport_receive(frame);
	else if (!skb_copy_bits(frame, 0, &signal, sizeof(signal)))
		ibport_set_link(signal.up);
	consume_skb(frame);
	return NET_RX_SUCCESS;
}

static struct packet_type packets = { .type = cpu_to_be16(ETHER_TYPE_PACKET), .func = from_cable };
static struct packet_type signals = { .type = cpu_to_be16(ETHER_TYPE_SIGNAL), .func = from_cable };

static void plug_in(void)
{
	packets.dev = signals.dev = ibport.cable;
	dev_add_pack(&packets);
	dev_add_pack(&signals);
	ibport_signal(true);
}

static void unplug(void)
{
	ibport_signal(false);
	dev_remove_pack(&packets);
	dev_remove_pack(&signals);
	packets.dev = signals.dev = NULL;
}

static void dealloc_driver(struct ib_device *device)
{
	if (packets.dev)
		unplug();
	ibport.rxe_ops.dealloc_driver(device);
	ibport.rxe = NULL;
}

/* rxe's last call before it registers the device, and so the moment to make it another kind. */
int rxe_icrc_init(struct rxe_dev *rxe)
{
	struct ib_device_ops *ops = &rxe->ib_dev.ops;

	ibport.rxe_ops = *ops;
	ops->create_qp = ibport_create_qp;
	ops->dealloc_driver = dealloc_driver;
	ops->get_link_layer = get_link_layer;
	ops->get_port_immutable = get_port_immutable;
	ops->modify_qp = ibport_modify_qp;
	ops->process_mad = process_mad;
	ops->query_gid = query_gid;
	ops->query_pkey = query_pkey;
	ops->query_port = query_port;

	strscpy(rxe->ib_dev.node_desc, "lab adapter");
	rxe->attr.vendor_id = VENDOR_ID;
	rxe->port.attr.pkey_tbl_len = PKEYS;
	rxe->port.attr.port_cap_flags |= IB_PORT_CLIENT_REG_SUP;
	rxe->qp_pool.limit = XA_LIMIT(max(first_qpn, rxe->qp_pool.limit.min), IB_MULTICAST_QPN - 1);

	ibport.guid = rxe->port.port_guid;
	ibport.grh_required = grh_required;
	ibport_reset_settings();
	return 0;
}

int rxe_net_add(const char *name, struct net_device *cable)
{
	struct rxe_dev *rxe;
	int err;

	if (ibport.rxe)
		return -EEXIST;
	rxe = ib_alloc_device(rxe_dev, ib_dev);
	if (!rxe)
		return -ENOMEM;
	ibport = (struct ibport){ .rxe = rxe, .cable = cable };
	err = rxe_add(rxe, cable->mtu, name, cable);
	if (err) {
		ib_dealloc_device(&rxe->ib_dev);
		ibport.rxe = NULL;
		return err;
	}
	plug_in();
	return 0;
}

const char *rxe_parent_name(struct rxe_dev *rxe, unsigned int port) { return ibport.cable->name; }

/* What rxe does for IP, and InfiniBand has no need of. */
void rxe_set_port_state(struct rxe_dev *rxe) {}
int rxe_net_init(void) { return 0; }
void rxe_net_exit(void) {}
