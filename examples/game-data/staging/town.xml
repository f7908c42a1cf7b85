<?xml version="1.0" encoding="UTF-8"?>
<npcs zone="Willow Ford">
  <npc id="3001" name="Ferryman" name_ru="Паромщик" level="30" type="teleporter">
    <routes>
      <route to="Reed Marsh" price="15"/>
      <route to="Old Quarry" price="55"/>
    </routes>
  </npc>
  <npc id="3002" name="Herbalist" name_ru="Травница" level="25" type="merchant">
    <sells>
      <offer item="204" price="30"/> <!-- Healing Draught -->
    </sells>
  </npc>
</npcs>
