<?xml version="1.0" encoding="UTF-8"?>
<!DOCTYPE topology SYSTEM "hwloc2.dtd">
<topology version="2.0">
  <object type="Machine" os_index="0" cpuset="0x3" complete_cpuset="0x3" nodeset="0x3" complete_nodeset="0x3">
    <object type="Package" os_index="0" cpuset="0x1" complete_cpuset="0x1" nodeset="0x1" complete_nodeset="0x1">
      <object type="NUMANode" os_index="0" cpuset="0x1" complete_cpuset="0x1" nodeset="0x1" complete_nodeset="0x1"/>
      <object type="PU" os_index="0" cpuset="0x1" complete_cpuset="0x1" nodeset="0x1" complete_nodeset="0x1"/>
      <object type="Bridge" bridge_type="0-1" bridge_pci="0000:[00-03]">
        <object type="PCIDev" pci_busid="0000:03:00.0" pci_type="0207 [0000:0000] [0000:0000] 00">
          <object type="OSDev" name="mlx5_0" osdev_type="3"/>
        </object>
      </object>
      <object type="Bridge" bridge_type="0-1" bridge_pci="0002:[00-03]">
        <object type="PCIDev" pci_busid="0002:03:00.0" pci_type="0207 [0000:0000] [0000:0000] 00">
          <object type="OSDev" name="mlx5_1" osdev_type="3"/>
        </object>
      </object>
      <object type="Bridge" bridge_type="0-1" bridge_pci="0008:[00-01]">
        <object type="PCIDev" pci_busid="0008:01:00.0" pci_type="0302 [0000:0000] [0000:0000] 00"/>
      </object>
      <object type="Bridge" bridge_type="0-1" bridge_pci="0009:[00-01]">
        <object type="PCIDev" pci_busid="0009:01:00.0" pci_type="0302 [0000:0000] [0000:0000] 00"/>
      </object>
    </object>
    <object type="Package" os_index="1" cpuset="0x2" complete_cpuset="0x2" nodeset="0x2" complete_nodeset="0x2">
      <object type="NUMANode" os_index="1" cpuset="0x2" complete_cpuset="0x2" nodeset="0x2" complete_nodeset="0x2"/>
      <object type="PU" os_index="1" cpuset="0x2" complete_cpuset="0x2" nodeset="0x2" complete_nodeset="0x2"/>
      <object type="Bridge" bridge_type="0-1" bridge_pci="0010:[00-03]">
        <object type="PCIDev" pci_busid="0010:03:00.0" pci_type="0207 [0000:0000] [0000:0000] 00">
          <object type="OSDev" name="mlx5_2" osdev_type="3"/>
        </object>
      </object>
      <object type="Bridge" bridge_type="0-1" bridge_pci="0012:[00-03]">
        <object type="PCIDev" pci_busid="0012:03:00.0" pci_type="0207 [0000:0000] [0000:0000] 00">
          <object type="OSDev" name="mlx5_3" osdev_type="3"/>
        </object>
      </object>
      <object type="Bridge" bridge_type="0-1" bridge_pci="0018:[00-01]">
        <object type="PCIDev" pci_busid="0018:01:00.0" pci_type="0302 [0000:0000] [0000:0000] 00"/>
      </object>
      <object type="Bridge" bridge_type="0-1" bridge_pci="0019:[00-01]">
        <object type="PCIDev" pci_busid="0019:01:00.0" pci_type="0302 [0000:0000] [0000:0000] 00"/>
      </object>
    </object>
  </object>
</topology>
