// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
/* Address vectors, in place of rxe_av.c. */
#include "ibport.h"

static_assert(sizeof(struct local_route) == sizeof_field(struct rxe_av, dmac));

void rxe_init_av(struct rdma_ah_attr *attr, struct rxe_av *av)
{
	const struct ib_global_route *grh = rdma_ah_read_grh(attr);

	*av = (struct rxe_av){
		.port_num = 1,
		.grh = { .flow_label = grh->flow_label, .sgid_index = grh->sgid_index,
			 .hop_limit = grh->hop_limit, .traffic_class = grh->traffic_class },
	};
	memcpy(&av->grh.dgid, &grh->dgid, sizeof(grh->dgid));
	*route_of(av) = (struct local_route){
		.dlid = rdma_ah_get_dlid(attr), .sl = attr->sl, .path_bits = rdma_ah_get_path_bits(attr),
		.rate = attr->static_rate, .global = !!(attr->ah_flags & IB_AH_GRH),
	};
}

void rxe_av_to_attr(struct rxe_av *av, struct rdma_ah_attr *attr)
{
	const struct local_route *route = route_of(av);

	*attr = (struct rdma_ah_attr){
		.type = RDMA_AH_ATTR_TYPE_IB, .port_num = 1, .sl = route->sl, .static_rate = route->rate,
		.ib = { .dlid = route->dlid, .src_path_bits = route->path_bits },
	};
	if (route->global)
		rdma_ah_set_grh(attr, (union ib_gid *)&av->grh.dgid, av->grh.flow_label, av->grh.sgid_index,
				av->grh.hop_limit, av->grh.traffic_class);
}

/* ib_core has checked the port, the source GID and, where one is required, that there is a GRH. */
int rxe_av_chk_attr(struct rxe_qp *qp, struct rdma_ah_attr *attr) { return 0; }
int rxe_ah_chk_attr(struct rxe_ah *ah, struct rdma_ah_attr *attr) { return 0; }

/* The caller releases *held. */
struct rxe_av *rxe_get_av(struct rxe_pkt_info *pkt, struct rxe_ah **held)
{
	*held = NULL;
	if (!(pkt->mask & RXE_DETH_MASK))
		return &pkt->qp->pri_av;
	*held = rxe_pool_get_index(&pkt->rxe->ah_pool, pkt->wqe->wr.wr.ud.ah_num);
	return *held ? &(*held)->av : NULL;
}
