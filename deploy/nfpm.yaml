# `make package` installs into a staging directory and sets the variables.
name: ipoibd
version: ${PACKAGE_VERSION}
version_schema: none
arch: ${PACKAGE_ARCH}
section: net
priority: optional
maintainer: ${PACKAGE_MAINTAINER}
description: |
  IP over InfiniBand connected mode, in user space
  ipoibd carries IPv4 and IPv6 over reliable RDMA connections (RFC 4391, RFC 4755)
  on InfiniBand and RoCE, with an MTU of up to 65520 bytes.
depends:
  - libc6 (>= 2.36)
  - libibverbs1 (>= 44)
  - librdmacm1 (>= 44)
  - libibumad3 (>= 44)
  - ibverbs-providers
  - systemd | systemd-standalone-sysusers | systemd-sysusers
recommends:
  - kmod
  - udev
contents:
  - {src: "${PACKAGE_ROOT}/usr", dst: /usr, type: tree, expand: true}
  - {dst: /etc/ipoibd, type: dir}
scripts:
  postinstall: deploy/debian/postinst
  preremove: deploy/debian/prerm
  postremove: deploy/debian/postrm
